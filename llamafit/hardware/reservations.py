"""How much memory the running servers have reserved, and how much of it they use already."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import psutil

from llamafit.hardware.exit_cause import KillCounts
from llamafit.hardware.machine import Device, OtherServer
from llamafit.hardware.nvidia import NvmlCard
from llamafit.hardware.ram import private_bytes
from llamafit.llamacpp.backends import HOST


@dataclass(frozen=True)
class Reservation:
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
    reservations: list[Reservation]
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


def in_use_bytes(launch: LaunchRecord, cards: Sequence[NvmlCard]) -> dict[str, int | None]:
    """What a running server holds of each promise; None where the driver does not tell."""
    process, pids = launch.process(), {launch.pid}
    with contextlib.suppress(psutil.Error):
        pids |= {child.pid for child in process.children(recursive=True)} if process else set()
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
    """As `in_use_bytes`, with the mapped weights as planned: what compares with the plan."""
    used = in_use_bytes(launch, cards)
    return {
        reservation.name: None
        if (size := used[reservation.name]) is None
        else size + reservation.mapped_bytes
        for reservation in launch.reservations
    }


class RunningServers:
    """Made before free memory is read: what a server takes in between counts twice, not never."""

    def __init__(self, launches: Sequence[LaunchRecord], cards: Sequence[NvmlCard]) -> None:
        self.servers = [
            (launch, in_use_bytes(launch, cards))
            for launch in launches
            if launch.pid != os.getpid() and launch.process()
        ]
        if sys.platform == "darwin":  # its available RAM includes what programs hold
            for _, used in self.servers:
                used[HOST] = 0

    @property
    def holdings(self) -> list[tuple[Reservation, int | None]]:
        return [
            (reservation, used[reservation.name])
            for launch, used in self.servers
            for reservation in launch.reservations
        ]

    def recognise(self, devices: Sequence[Device]) -> None:
        """A server that had no UUID for a card promised it by name, as 0.2.0 did under Vulkan."""
        identities = {replace(device, uuid=None).identity: device.identity for device in devices}
        for launch, _ in self.servers:
            launch.reservations[:] = (
                replace(
                    reservation, identity=identities.get(reservation.identity, reservation.identity)
                )
                for reservation in launch.reservations
            )

    def outstanding_bytes(self, identity: str, free_bytes: int) -> int:
        """What servers were promised of this device, or of the host, and have not taken yet."""
        outstanding = 0
        unseen = []
        for reservation, used in self.holdings:
            if not (share := _share_of(reservation, identity)):
                continue
            if used is None:
                unseen.append(share)
            else:
                outstanding += max(share.planned_bytes - used, 0)
        if unseen:
            # The fall in free memory since they started is all that shows what they have loaded.
            before = max(
                (p.free_bytes for p, _ in self.holdings if p.identity == identity), default=0
            )
            loaded = min(max(max(before, 0) - free_bytes, 0), sum(p.start_bytes for p in unseen))
            contexts = sum(reservation.context_bytes for reservation in unseen)
            outstanding += (
                sum(reservation.planned_bytes for reservation in unseen) + contexts - loaded
            )
        return outstanding

    def described(self, devices: Sequence[Device]) -> tuple[OtherServer, ...]:
        places = {device.identity: device.name for device in devices} | {HOST: HOST}
        found = []
        for launch, used in self.servers:
            claims: Counter[str] = Counter()
            for reservation, (identity, place) in product(launch.reservations, places.items()):
                if share := _share_of(reservation, identity):
                    held = max(share.planned_bytes, used[reservation.name] or 0)
                    claims[place] += held + share.context_bytes
            found.append(OtherServer(launch.pid, launch.summary, dict(claims)))
        return tuple(found)


def _share_of(reservation: Reservation, identity: str) -> Reservation | None:
    """The part of a promise that falls on this device, or on the host."""
    if reservation.identity == identity:
        return reservation
    if identity == HOST == reservation.pool:
        return replace(
            reservation,
            planned_bytes=reservation.planned_bytes - reservation.carved_bytes,
            start_bytes=max(reservation.start_bytes - reservation.carved_bytes, 0),
        )
    return None
