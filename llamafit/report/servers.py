"""The servers that llamafit started: where one will listen, and what each uses now."""

import time
from collections.abc import Sequence

from llamafit.hardware.exit_cause import ExitCause
from llamafit.hardware.machine import place_name
from llamafit.launch.record import ServerStatus
from llamafit.llamacpp.address import Address
from llamafit.report.as_json import JsonObject
from llamafit.report.page import BAD, GOOD, HEADING, Page, bar, titles
from llamafit.shell import ShellCommand
from llamafit.text import and_list
from llamafit.units import format_size

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # a browser cannot open "every address"


def starting_text(address: Address) -> str:
    """The last line before the server's own log."""
    sockets = [host for host in address.hosts if host.endswith(".sock")]
    hosts = [host for host in address.hosts if host not in sockets]
    if hosts and not address.port:
        return "Starting llama-server on a free port, which its log names"
    urls = [address.url(_LOOPBACK_FOR.get(host, host)) for host in hosts]
    if not _LOOPBACK_FOR.keys().isdisjoint(hosts):
        urls.append("this machine's other addresses")
    api = f"{address.prefix}/v1"
    return f"Starting llama-server on {and_list([*sockets, *urls])} (OpenAI API at {api})"


def show_servers(page: Page, statuses: Sequence[ServerStatus]) -> None:
    for index, status in enumerate(statuses):
        if index:
            page.line()
        _show_server(page, status)


def _show_server(page: Page, status: ServerStatus) -> None:
    launch, used = status.record, status.used_bytes
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(launch.started_at))
    page.prose(launch.summary, 0, HEADING)
    state = "Last launch, no longer running" if used is None else f"Running as PID {launch.pid}"
    if status.addresses:
        state += f" at {' and '.join(status.addresses)}"
    page.prose(f"{state}; started {started} with")
    page.command(ShellCommand(launch.flags), 4)
    page.line()
    rows = [titles("Memory", "Planned peak", *(() if used is None else ("In use now", "")))]
    for reservation in launch.reservations:
        rows.append([place_name(reservation.name), format_size(reservation.planned_bytes)])
        if used is not None and (size := used[reservation.name]) is None:
            rows[-1] += ["not reported", ""]
        elif used is not None and size is not None:
            style = BAD if size > reservation.planned_bytes else GOOD
            rows[-1] += [
                format_size(size),
                bar(size / max(reservation.planned_bytes, 1), 12, style),
            ]
    page.table(rows, "<>")
    if status.exit_cause and (text := _exit_text(status.exit_cause)):
        page.line()
        page.prose(text)


def _exit_text(exit_cause: ExitCause) -> str | None:
    limit = f"its cgroup's limit of {format_size(exit_cause.limit_bytes or 0)}"
    match exit_cause.cause:
        case "restart":
            return "The machine has restarted since."
        case "cgroup":
            return (
                f"It was probably killed: since it started, the kernel has killed a process at "
                f"{limit}. Raise the limit, or plan for less with --ram."
            )
        case "machine":
            where = f", perhaps at {limit}" if exit_cause.limit_bytes else ""
            return (
                "It may have been killed: since it started, the kernel has killed a process for "
                f"lack of RAM{where}. `journalctl -k` names it."
            )
        case "other":
            return (
                "The kernel did not kill it for lack of RAM. If you did not stop it, the end of "
                "its log has the reason."
            )
    return None


def server_object(status: ServerStatus) -> JsonObject:
    launch, used = status.record, status.used_bytes
    pools = []
    for reservation in launch.reservations:
        in_use = used[reservation.name] if used else None
        pools.append(
            {"name": reservation.name, "planned": reservation.planned_bytes, "used": in_use}
        )
    return {
        "pid": launch.pid,
        "running": used is not None,
        "addresses": list(status.addresses),
        "ended": _exit_text(status.exit_cause) if status.exit_cause else None,
        "started_at": launch.started_at,
        "summary": launch.summary,
        "flags": launch.flags,
        "pools": pools,
    }
