"""Records what a launch claims of each device and of the host, for its neighbours to count."""

import time

import psutil

from llamafit.core.machine import HOST, Device
from llamafit.launch.planning import PlannedLaunch
from llamafit.machine.fate import read_kill_counts
from llamafit.machine.neighbours import LaunchRecord, Promise, process_start, save
from llamafit.memory.loading import is_mapped
from llamafit.planner.plan import AT_START, Plan
from llamafit.planner.summary import summary
from llamafit.server.command import words_of


def record(planned: PlannedLaunch, pid: int) -> LaunchRecord:
    plan, chosen = planned.plan, list(words_of(planned.command.chosen))
    start = process_start(psutil.Process(pid))
    launch = LaunchRecord(
        pid, start, time.time(), summary(plan), chosen, _promises(plan), read_kill_counts()
    )
    save(launch)
    return launch


def _promises(plan: Plan) -> list[Promise]:
    found = [
        Promise(
            name=device.name,
            identity=device.identity,
            pool=device.pool,
            planned_bytes=pool.planned_bytes,
            start_bytes=pool.bytes_of(*AT_START),
            free_bytes=device.free_bytes + device.promised_bytes,
            context_bytes=0 if device.limited else device.context_bytes,
            mapped_bytes=pool.bytes_of("weights") if _maps_weights(plan, device) else 0,
            carved_bytes=device.carved_bytes(pool.planned_bytes),
        )
        for pool in plan.device_pools
        if (device := pool.device) and pool.items
    ]
    machine, items = plan.inputs.machine, [i for i in plan.host.items if i.place == HOST]
    host = Promise(
        name=HOST,
        identity=HOST,
        pool=HOST,
        planned_bytes=sum(item.size_bytes for item in items),
        start_bytes=sum(item.size_bytes for item in items if item.when == "start"),
        free_bytes=machine.ram_bytes + machine.promised_bytes,
        context_bytes=0,
        mapped_bytes=plan.mapped_bytes,
    )
    return [*found, host]


def _maps_weights(plan: Plan, device: Device) -> bool:
    return device.traits.wraps_mapped_file and is_mapped(plan.config, plan.placement)
