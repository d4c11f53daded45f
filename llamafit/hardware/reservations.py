"""A record of each launch, so that the next one knows what memory is already spoken for."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import psutil

from llamafit import storage
from llamafit.hardware.machine import Device, Neighbour
from llamafit.hardware.nvidia import NvmlCard
from llamafit.hardware.oom_kills import KillCounts, kill_counts_from
from llamafit.hardware.ram import private_bytes
from llamafit.llamacpp.backends import HOST

RECORD_VERSION = 1
_MOST_BYTES = 1 << 56


@dataclass(frozen=True)
class Promise:
    """One device's part of a launch, or the host's."""

    name: str
    identity: str
    pool: str
    planned_bytes: int
    start_bytes: int  # the part that is taken while the model loads
    free_bytes: int  # before the launch
    context_bytes: int  # the CUDA context, which is beside the plan
    mapped_bytes: int  # the part that is pages of the model's file
    carved_bytes: int = 0  # the part that is in an iGPU's carve-out, and so not in RAM


@dataclass(frozen=True)
class LaunchRecord:
    pid: int
    process_start: float  # with the PID, this names one process for good
    started_at: float
    summary: str
    flags: list[str]  # llamafit's choices only: the user's own may hold secrets
    promises: list[Promise]
    kill_counts: KillCounts = field(default_factory=KillCounts)
    is_router: bool = False  # it holds no model itself: its children do

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            process = psutil.Process(self.pid)
            same = abs(process_start(process) - self.process_start) < 0.5
            if same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def process_start(process: psutil.Process) -> float:
    """On Linux the time since boot, because psutil's figure moves when the clock is set."""
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


def save(launch: LaunchRecord) -> None:
    for path, earlier in _records():
        if not earlier.process():
            with contextlib.suppress(OSError):
                path.unlink()
    if state := storage.folder("state"):
        record = {"version": RECORD_VERSION, **asdict(launch)}
        storage.write_json(state / f"launch-{launch.pid}-{launch.process_start:.0f}.json", record)


def launches() -> list[LaunchRecord]:
    """The running servers and those that ended since the last launch, the oldest first."""
    return sorted((launch for _, launch in _records()), key=lambda launch: launch.started_at)


def _records() -> list[tuple[Path, LaunchRecord]]:
    state, found = storage.folder("state"), []
    with contextlib.suppress(OSError):
        for path in state.glob("launch-*.json") if state else ():
            with contextlib.suppress(TypeError, KeyError, ValueError, OverflowError):
                found.append((path, _launch(storage.read_json(path))))
    return found


def _launch(record: Any) -> LaunchRecord:
    if record["version"] != RECORD_VERSION or not 0 <= record["started_at"] < 1 << 34:
        raise ValueError("not a record that this release can read")
    sizes = ("planned_bytes", "start_bytes", "free_bytes", "context_bytes", "mapped_bytes")
    promises = []
    for fields in record["promises"]:
        names = [str(fields[key]) for key in ("name", "identity", "pool")]
        counts = {key: _size(fields[key]) for key in sizes}
        carved = _size(dict(fields).get("carved_bytes", 0))
        promises.append(Promise(names[0], names[1], names[2], **counts, carved_bytes=carved))
    return LaunchRecord(
        int(record["pid"]),
        float(record["process_start"]),
        float(record["started_at"]),
        str(record["summary"]),
        [str(word) for word in record["flags"]],
        promises,
        kill_counts_from(record.get("kill_counts")),
        bool(record.get("is_router")),
    )


def _size(value: Any) -> int:
    if not -_MOST_BYTES < (size := int(value)) < _MOST_BYTES:
        raise ValueError("no size of a real machine")
    return max(size, 0)


def in_use_bytes(launch: LaunchRecord, cards: Sequence[NvmlCard]) -> dict[str, int | None]:
    """What a running server holds of each promise; None where the driver does not tell."""
    process, pids = launch.process(), {launch.pid}
    with contextlib.suppress(psutil.Error):
        pids |= {child.pid for child in process.children(recursive=True)} if process else set()
    used: dict[str, int | None] = {HOST: private_bytes(process) if process else 0}
    for promise in launch.promises:
        if launch.is_router and len(pids) == 1:
            used.setdefault(promise.name, 0)
        card = next((card for card in cards if card.uuid == promise.identity), None)
        sizes = [size for pid, size in card.process_bytes if pid in pids] if card else []
        used.setdefault(promise.name, max(sum(sizes) - promise.context_bytes, 0) if sizes else None)
    return used


def resident_bytes(launch: LaunchRecord, cards: Sequence[NvmlCard]) -> dict[str, int | None]:
    """As `in_use_bytes`, with the mapped weights as planned: what compares with the plan."""
    used = in_use_bytes(launch, cards)
    return {
        promise.name: None if (size := used[promise.name]) is None else size + promise.mapped_bytes
        for promise in launch.promises
    }


class Neighbours:
    """Made before free memory is read: what a server takes in between counts twice, not never."""

    def __init__(self, cards: Sequence[NvmlCard]) -> None:
        self.servers = [
            (launch, in_use_bytes(launch, cards))
            for launch in launches()
            if launch.pid != os.getpid() and launch.process()
        ]
        if sys.platform == "darwin":  # its available RAM includes what programs hold
            for _, used in self.servers:
                used[HOST] = 0

    @property
    def holdings(self) -> list[tuple[Promise, int | None]]:
        return [
            (promise, used[promise.name])
            for launch, used in self.servers
            for promise in launch.promises
        ]

    def recognise(self, devices: Sequence[Device]) -> None:
        """A server that had no UUID for a card promised it by name, as 0.2.0 did under Vulkan."""
        identities = {replace(device, uuid=None).identity: device.identity for device in devices}
        for launch, _ in self.servers:
            launch.promises[:] = (
                replace(promise, identity=identities.get(promise.identity, promise.identity))
                for promise in launch.promises
            )

    def owed_bytes(self, identity: str, free_bytes: int) -> int:
        """What servers were promised of this device, or of the host, and have not taken yet."""
        owed = 0
        unseen = []
        for promise, used in self.holdings:
            if not (share := _share_of(promise, identity)):
                continue
            if used is None:
                unseen.append(share)
            else:
                owed += max(share.planned_bytes - used, 0)
        if unseen:
            # The fall in free memory since they started is all that shows what they have loaded.
            before = max(
                (p.free_bytes for p, _ in self.holdings if p.identity == identity), default=0
            )
            loaded = min(max(before - free_bytes, 0), sum(p.start_bytes for p in unseen))
            contexts = sum(promise.context_bytes for promise in unseen)
            owed += sum(promise.planned_bytes for promise in unseen) + contexts - loaded
        return owed

    def described(self, devices: Sequence[Device]) -> tuple[Neighbour, ...]:
        places = {device.identity: device.name for device in devices} | {HOST: HOST}
        found = []
        for launch, used in self.servers:
            claims: Counter[str] = Counter()
            for promise, (identity, place) in product(launch.promises, places.items()):
                if share := _share_of(promise, identity):
                    held = max(share.planned_bytes, used[promise.name] or 0)
                    claims[place] += held + share.context_bytes
            found.append(Neighbour(launch.pid, launch.summary, dict(claims)))
        return tuple(found)


def _share_of(promise: Promise, identity: str) -> Promise | None:
    """The part of a promise that falls on this device, or on the host."""
    if promise.identity == identity:
        return promise
    if identity == HOST == promise.pool:
        return replace(
            promise,
            planned_bytes=promise.planned_bytes - promise.carved_bytes,
            start_bytes=max(promise.start_bytes - promise.carved_bytes, 0),
        )
    return None
