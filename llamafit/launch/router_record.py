"""Records what a router claims: the most that its children can take together."""

import time

import psutil

from llamafit.core.machine import HOST
from llamafit.core.text import plural
from llamafit.launch.several import SeveralPlans
from llamafit.machine.fate import read_kill_counts
from llamafit.machine.neighbours import LaunchRecord, Promise, process_start, save
from llamafit.planner import shares
from llamafit.planner.plan import AT_START
from llamafit.server.command import Command, words_of


def record_router(several: SeveralPlans, command: Command, pid: int) -> None:
    models = plural(len(several.launches), "model")
    record = LaunchRecord(
        pid=pid,
        process_start=process_start(psutil.Process(pid)),
        started_at=time.time(),
        summary=f"Router · {models} · at most {several.joint.count} at once",
        flags=list(words_of(command.chosen)),
        promises=_promises(several),
        kill_counts=read_kill_counts(),
        is_router=True,
    )
    save(record)


def _promises(several: SeveralPlans) -> list[Promise]:
    """Each child's driver context is within the planned bytes, as it is in what NVML reports."""
    pools = several.joint.pools
    machine = pools.machine
    on_devices = [
        Promise(
            name=device.name,
            identity=device.identity,
            pool=device.pool,
            planned_bytes=peak,
            start_bytes=_start_bytes(several, device.name),
            free_bytes=device.free_bytes + device.promised_bytes,
            context_bytes=0,
            mapped_bytes=0,
            carved_bytes=device.carved_bytes(peak),
        )
        for device in machine.all_devices
        if (peak := several.peak_bytes(device.name))
    ]
    integrated = sum(promise.planned_bytes for promise in on_devices if promise.pool == HOST)
    in_ram = Promise(
        name=HOST,
        identity=HOST,
        pool=HOST,
        planned_bytes=max(several.peak_bytes(HOST) - integrated, 0) + pools.reserved.get(HOST, 0),
        start_bytes=0,
        free_bytes=machine.ram_bytes + machine.promised_bytes,
        context_bytes=0,
        mapped_bytes=0,
    )
    return [*on_devices, in_ram]


def _start_bytes(several: SeveralPlans, device_name: str) -> int:
    sizes = (
        pool.bytes_of(*AT_START)
        for plan in several.joint.plans.values()
        for pool in plan.device_pools
        if pool.name == device_name
    )
    return shares.peak_bytes(sizes, several.joint.count)
