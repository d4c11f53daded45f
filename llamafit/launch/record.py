"""The record of each launch: what it reserves, and what it uses now."""

import time
from typing import NamedTuple

import psutil

from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import read_cards
from llamafit.hardware.oom_kills import Fate, fate_of, read_kill_counts
from llamafit.hardware.reservations import (
    LaunchRecord,
    Promise,
    launches,
    process_start,
    resident_bytes,
    save,
)
from llamafit.launch.planning import PlannedLaunch
from llamafit.llamacpp.address import addresses_of
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.command import words_of
from llamafit.memory.loading import is_mapped
from llamafit.planner.plan import AT_START, Plan, summary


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


class ServerStatus(NamedTuple):
    record: LaunchRecord
    used_bytes: dict[str, int | None] | None  # by pool; None for a server that has ended
    addresses: tuple[str, ...] = ()  # where a running one listens
    fate: Fate | None = None  # of one that has ended


def server_statuses() -> list[ServerStatus]:
    """Those that are running, or else the last one that ran."""
    records = launches()
    running = [record for record in records if record.process()]
    if not running:
        return [
            ServerStatus(record, None, fate=fate_of(record.kill_counts, record.started_at))
            for record in records[-1:]
        ]
    cards = read_cards()
    return [
        ServerStatus(record, resident_bytes(record, cards), addresses_of(record.pid))
        for record in running
    ]
