"""How much memory the running llamafit servers have reserved, and how much of it they use."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import psutil
from msgspec import Struct, field

from llamafit.hardware.exit_cause import KillCounts
from llamafit.hardware.linux import read_boot_id
from llamafit.hardware.machine import Device, OtherServer
from llamafit.hardware.nvidia import NvmlCard
from llamafit.hardware.ram import private_bytes
from llamafit.llamacpp.backends import HOST

_BOOT_TIME_ERROR_S = 5  # Linux gives it in whole seconds, and it moves as the clock is corrected


@dataclass(frozen=True)
class Reservation:
    """The memory that one launch reserves on one device, or on the host."""

    name: str
    identity: str
    pool: str
    planned_bytes: int
    start_bytes: int  # the part that is allocated while the model loads
    free_bytes: int  # before the launch
    context_bytes: int  # the CUDA context, which is not included in planned_bytes
    mapped_bytes: int  # the part that is mapped from the model's file
    carved_bytes: int = 0  # the part that is in an iGPU's carve-out, and so not in RAM


class LaunchRecord(Struct, frozen=True):
    pid: int
    process_start: float  # together with the PID, this identifies the process within one boot
    started_at: float
    summary: str
    flags: list[str]  # only llamafit's choices: the user's flags may contain secrets
    reservations: list[Reservation] = field(name="promises")
    kill_counts: KillCounts = field(default_factory=KillCounts)
    is_router: bool = False  # a router loads no model itself; its child processes do
    boot_id: str | None = None  # only on Linux, and not from releases up to 0.3.0

    @property
    def has_other_boot_id(self) -> bool:
        return self.boot_id is not None and self.boot_id != read_boot_id()

    def process(self, may_be_zombie: bool = False) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            process = psutil.Process(self.pid)
            if self._is_of(process) and (may_be_zombie or process.status() != psutil.STATUS_ZOMBIE):
                return process
        return None

    def _is_of(self, process: psutil.Process) -> bool:
        """A service gets much the same PID and start time at each boot, so those are not enough."""
        if self.has_other_boot_id or abs(process_start(process) - self.process_start) >= 0.5:
            return False
        if process.create_time() < self.started_at + _BOOT_TIME_ERROR_S:
            return True
        # It seems younger than its record: the machine was restarted, or only the clock was set.
        return bool(self.flags) and " ".join(self.flags) in " ".join(process.cmdline())

    def pids(self) -> set[int]:
        """Of the server and its children."""
        children = []
        with contextlib.suppress(psutil.Error):
            if process := self.process():
                children = process.children(recursive=True)
        return {self.pid, *(child.pid for child in children)}


def process_start(process: psutil.Process) -> float:
    """The process's start time.

    On Linux it is relative to boot, so setting the clock has no effect.
    """
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


def in_use_bytes(launch: LaunchRecord, cards: Sequence[NvmlCard]) -> dict[str, int | None]:
    """How much of each reservation a running server uses; None if the driver does not report it."""
    process, pids = launch.process(), launch.pids()
    used: dict[str, int | None] = {HOST: private_bytes(process) if process else 0}
    for reservation in launch.reservations:
        if launch.is_router and len(pids) == 1:
            used.setdefault(reservation.name, 0)
        card = next((card for card in cards if card.uuid == reservation.identity), None)
        sizes = [size for pid, size in card.process_bytes if pid in pids] if card else []
        used.setdefault(
            reservation.name, max(sum(sizes) - reservation.context_bytes, 0) if sizes else None
        )
    return used


def resident_bytes(launch: LaunchRecord, cards: Sequence[NvmlCard]) -> dict[str, int | None]:
    """`in_use_bytes` plus the planned mapped weights, so that it is comparable with the plan."""
    used = in_use_bytes(launch, cards)
    resident: dict[str, int | None] = {}
    for reservation in launch.reservations:
        size = used[reservation.name]
        resident[reservation.name] = None if size is None else size + reservation.mapped_bytes
    return resident


class RunningServers:
    """A snapshot of the other llamafit servers and their memory use.

    Create it before reading free memory. Memory that a server allocates in between is then counted
    twice, which is safer than missing it.
    """

    def __init__(self, launches: Sequence[LaunchRecord], cards: Sequence[NvmlCard]) -> None:
        self.servers = [
            (launch, in_use_bytes(launch, cards))
            for launch in launches
            if launch.pid != os.getpid() and launch.process()
        ]
        if sys.platform == "darwin":  # the usable RAM on macOS includes memory that programs use
            for _, used in self.servers:
                used[HOST] = 0

    @property
    def _usage(self) -> list[tuple[Reservation, int | None]]:
        return [
            (reservation, used[reservation.name])
            for launch, used in self.servers
            for reservation in launch.reservations
        ]

    def outstanding_bytes(self, identity: str, free_bytes: int) -> int:
        """The memory that is reserved on this device, or on the host, but not allocated yet."""
        outstanding = 0
        unmeasured = []
        for reservation, used in self._usage:
            if not (share := _share_of(reservation, identity)):
                continue
            if used is None:
                unmeasured.append(share)
            else:
                outstanding += max(share.planned_bytes - used, 0)
        if unmeasured:
            # Estimate what these servers have loaded from the drop in free memory since launch.
            before = max(
                (r.free_bytes for r, _ in self._usage if r.identity == identity), default=0
            )
            drop = max(max(before, 0) - free_bytes, 0)
            loaded = min(drop, sum(r.start_bytes for r in unmeasured))
            outstanding += sum(r.planned_bytes + r.context_bytes for r in unmeasured) - loaded
        return outstanding

    def described(self, devices: Sequence[Device]) -> tuple[OtherServer, ...]:
        """Each server, with the memory that it uses or has reserved in each place."""
        places = {device.identity: device.name for device in devices} | {HOST: HOST}
        found = []
        for launch, used in self.servers:
            reserved: Counter[str] = Counter()
            for reservation, (identity, place) in product(launch.reservations, places.items()):
                if share := _share_of(reservation, identity):
                    size_bytes = max(share.planned_bytes, used[reservation.name] or 0)
                    reserved[place] += size_bytes + share.context_bytes
            found.append(OtherServer(launch.pid, launch.summary, dict(reserved)))
        return tuple(found)


def _share_of(reservation: Reservation, identity: str) -> Reservation | None:
    """The part of a reservation that applies to this device, or to the host."""
    if reservation.identity == identity:
        return reservation
    if identity == HOST == reservation.pool:
        return replace(
            reservation,
            planned_bytes=reservation.planned_bytes - reservation.carved_bytes,
            start_bytes=max(reservation.start_bytes - reservation.carved_bytes, 0),
        )
    return None
