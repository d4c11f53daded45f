"""The machine's memory, and what the servers that llamafit started use of it."""

import time
from collections.abc import Mapping

from llamafit.machine.known import short_name
from llamafit.machine.neighbours import Launch
from llamafit.machine.pools import Machine
from llamafit.report.as_json import Object
from llamafit.report.page import BAD, GOOD, HEADING, Page, bar, titles
from llamafit.units import format_size

Used = Mapping[str, int | None]


def show_machine(page: Page, machine: Machine) -> None:
    rows = [titles("Pool", "", "Total", "Available", "Bandwidth")]
    for device in machine.devices:
        name = short_name(device.description)[:24] + " (shares RAM)" * device.unified
        sizes = map(format_size, (device.total_bytes, device.free_bytes))
        bandwidth = f"{device.bandwidth_gbps:.0f} GB/s" if device.bandwidth_gbps else "unknown"
        rows.append([device.name, name.strip(), *sizes, bandwidth])
    rows.append(
        ["Host", "RAM", *map(format_size, (machine.ram_total_bytes, machine.ram_bytes)), ""]
    )
    page.table(rows, "<<>")
    if unused := [device.name for device in machine.others]:
        page.prose(f"Listed by llama-server but not used: {', '.join(unused)}.")
    page.warnings(machine.warnings)


def show_launch(page: Page, launch: Launch, used: Used | None) -> None:
    """`used` is None for a server that has ended."""
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(launch.started_at))
    page.prose(launch.summary, 0, HEADING)
    state = "Last launch, no longer running" if used is None else f"Running as PID {launch.pid}"
    page.prose(f"{state}; started {started} with")
    page.command(launch.flags, 4)
    page.line()
    rows = [titles("Pool", "Planned peak", *(() if used is None else ("In use now", "")))]
    for promise in launch.promises:
        rows.append([promise.name.replace("host", "Host"), format_size(promise.planned_bytes)])
        if used is not None and (size := used[promise.name]) is None:
            rows[-1] += ["not reported", ""]
        elif used is not None and size is not None:
            style = BAD if size > promise.planned_bytes else GOOD
            rows[-1] += [format_size(size), bar(size / max(promise.planned_bytes, 1), 12, style)]
    page.table(rows, "<>")


def launch_object(launch: Launch, used: Used | None) -> Object:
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
