"""Keeps a record file per launch, with its reservations, and reports the servers' status.

The next launch reads the records to see how much memory is already reserved.
"""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from llamafit import storage
from llamafit.hardware.exit_cause import ExitCause, guess_exit_cause, read_kill_counts
from llamafit.hardware.linux import read_boot_id
from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.nvidia import read_cards
from llamafit.hardware.reservations import LaunchRecord, Reservation, process_start, resident_bytes
from llamafit.launch.hidden_cards import cards_only_opened
from llamafit.llamacpp.address import addresses_of
from llamafit.llamacpp.backends import HOST
from llamafit.memory.loading import is_mapped
from llamafit.planner.plan import AT_START, Plan

RECORD_VERSION = 1
_MAX_BYTES = 1 << 56
_MAX_TIMESTAMP = 1 << 34  # later dates cannot be printed everywhere


class ServerStatus(NamedTuple):
    record: LaunchRecord
    used_bytes: dict[str, int | None] | None  # by pool; None for a server that has ended
    addresses: tuple[str, ...] = ()  # where a running server listens
    exit_cause: ExitCause | None = None  # for a server that has ended


def reservations_for(plan: Plan) -> tuple[Reservation, ...]:
    """Return what a server for one model reserves on each GPU and in RAM."""
    reservations = []
    for pool in plan.device_pools:
        if (device := pool.device) and pool.items:
            can_map = device.traits.wraps_mapped_file
            maps_weights = can_map and is_mapped(plan.config, plan.placement)
            reservations.append(
                reserve_device(
                    device,
                    pool.planned_bytes,
                    start_bytes=pool.bytes_of(*AT_START),
                    context_bytes=0 if device.limited else device.context_bytes,
                    mapped_bytes=pool.bytes_of("weights") if maps_weights else 0,
                )
            )
    for card in cards_only_opened(plan):
        reservations.append(reserve_device(card, 0, 0, card.context_bytes))
    in_ram = [item for item in plan.host.items if item.place == HOST]
    ram = reserve_ram(
        plan.inputs.machine,
        sum(item.size_bytes for item in in_ram),
        start_bytes=sum(item.size_bytes for item in in_ram if item.when == "start"),
        mapped_bytes=plan.mapped_bytes,
    )
    return *reservations, ram


def reserve_device(
    device: Device,
    planned_bytes: int,
    start_bytes: int,
    context_bytes: int = 0,
    mapped_bytes: int = 0,
) -> Reservation:
    return Reservation(
        name=device.name,
        identity=device.identity,
        pool=device.pool,
        planned_bytes=planned_bytes,
        start_bytes=start_bytes,
        free_bytes=device.free_bytes + device.reserved_bytes,
        context_bytes=context_bytes,
        mapped_bytes=mapped_bytes,
        carved_bytes=device.carved_bytes(planned_bytes),
    )


def reserve_ram(
    machine: Machine, planned_bytes: int, start_bytes: int = 0, mapped_bytes: int = 0
) -> Reservation:
    return Reservation(
        name=HOST,
        identity=HOST,
        pool=HOST,
        planned_bytes=planned_bytes,
        start_bytes=start_bytes,
        free_bytes=machine.ram_bytes + machine.reserved_bytes,
        context_bytes=0,
        mapped_bytes=mapped_bytes,
    )


def write_record(
    pid: int, summary: str, flags: list[str], reservations: Sequence[Reservation], is_router: bool
) -> LaunchRecord:
    """Writes the record, and removes those of servers that have ended."""
    launch = LaunchRecord(
        pid=pid,
        process_start=process_start(psutil.Process(pid)),
        started_at=time.time(),
        summary=summary,
        flags=flags,
        reservations=list(reservations),
        kill_counts=read_kill_counts(),
        is_router=is_router,
        boot_id=read_boot_id(),
    )
    for path, earlier in _read_all():
        if not earlier.process():
            with contextlib.suppress(OSError):
                path.unlink()
    if state := storage.folder("state"):
        stored = {"version": RECORD_VERSION, **msgspec.to_builtins(launch)}
        storage.write_json(state / f"launch-{pid}-{launch.process_start:.0f}.json", stored)
    return launch


def server_statuses() -> list[ServerStatus]:
    """The running servers, or the last one that ran if none is running."""
    records = launches()
    running = [record for record in records if record.process()]
    if not running:
        return [
            ServerStatus(record, None, exit_cause=_exit_cause(record)) for record in records[-1:]
        ]
    cards = read_cards()
    return [
        ServerStatus(record, resident_bytes(record, cards), addresses_of(record.pid))
        for record in running
    ]


def _exit_cause(record: LaunchRecord) -> ExitCause:
    if record.has_other_boot_id:
        return ExitCause("restart")
    return guess_exit_cause(record.kill_counts, record.started_at)


def launches() -> list[LaunchRecord]:
    """The running servers and those that ended since the last launch, the oldest first."""
    return sorted((launch for _, launch in _read_all()), key=lambda launch: launch.started_at)


def _read_all() -> list[tuple[Path, LaunchRecord]]:
    """All records with their paths, except damaged ones and those from a later release."""
    state, found = storage.folder("state"), []
    with contextlib.suppress(OSError):
        for path in state.glob("launch-*.json") if state else ():
            with contextlib.suppress(ValueError, RecursionError):
                found.append((path, _read(path)))
    return found


def _read(path: Path) -> LaunchRecord:
    stored = storage.read_json(path)
    launch = msgspec.convert(stored, LaunchRecord)
    if stored.get("version") != RECORD_VERSION or not 0 <= launch.started_at < _MAX_TIMESTAMP:
        raise ValueError("not a record that this release can read")
    for part in (*launch.reservations, launch.kill_counts):
        if any(
            isinstance(value, int) and abs(value) >= _MAX_BYTES for value in vars(part).values()
        ):
            raise ValueError("no size of a real machine")
    return launch
