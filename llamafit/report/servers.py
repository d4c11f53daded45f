"""The servers that llamafit started: each one's plan beside what it uses now."""

import time
from collections.abc import Sequence

from llamafit.core.units import format_size
from llamafit.launch.running import ServerStatus
from llamafit.report.as_json import JsonObject
from llamafit.report.page import BAD, GOOD, HEADING, Page, bar, titles
from llamafit.report.words import place_name


def show_servers(page: Page, statuses: Sequence[ServerStatus]) -> None:
    for index, status in enumerate(statuses):
        if index:
            page.line()
        _show_server(page, status)


def _show_server(page: Page, status: ServerStatus) -> None:
    launch, used = status
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(launch.started_at))
    page.prose(launch.summary, 0, HEADING)
    state = "Last launch, no longer running" if used is None else f"Running as PID {launch.pid}"
    page.prose(f"{state}; started {started} with")
    page.command(launch.flags, 4)
    page.line()
    rows = [titles("Pool", "Planned peak", *(() if used is None else ("In use now", "")))]
    for promise in launch.promises:
        rows.append([place_name(promise.name), format_size(promise.planned_bytes)])
        if used is not None and (size := used[promise.name]) is None:
            rows[-1] += ["not reported", ""]
        elif used is not None and size is not None:
            style = BAD if size > promise.planned_bytes else GOOD
            rows[-1] += [format_size(size), bar(size / max(promise.planned_bytes, 1), 12, style)]
    page.table(rows, "<>")


def server_object(status: ServerStatus) -> JsonObject:
    launch, used = status
    pools = []
    for promise in launch.promises:
        in_use = used[promise.name] if used else None
        pools.append({"name": promise.name, "planned": promise.planned_bytes, "used": in_use})
    return {
        "pid": launch.pid,
        "running": used is not None,
        "started_at": launch.started_at,
        "summary": launch.summary,
        "flags": launch.flags,
        "pools": pools,
    }
