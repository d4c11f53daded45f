"""How much memory the running llamafit servers have reserved, and how much of it they use."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from llamafit.hardware import linux, windows
from llamafit.hardware.launch_record import LaunchRecord, Reservation
from llamafit.hardware.machine import Device, OtherServer
from llamafit.hardware.nvidia import NvmlCard
from llamafit.hardware.ram import private_bytes
from llamafit.llamacpp.backends import HOST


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


def reported_bytes(launch: LaunchRecord, cards: Sequence[NvmlCard]) -> dict[str, int | None]:
    """`resident_bytes`, with the figures of Linux and Windows for cards that NVML leaves out."""
    used, pids = resident_bytes(launch, cards), launch.pids()
    for reservation in launch.cards:
        if used[reservation.name] is not None:
            continue
        by_pid = {}
        if reservation.pci_address:
            by_pid = linux.vram_bytes_by_pid(reservation.pci_address, pids=pids)
        elif sys.platform == "win32" and len(launch.setup.gpus) == 1:  # it does not name the card
            by_pid = windows.dedicated_gpu_bytes()
        if sizes := [size for pid, size in by_pid.items() if pid in pids]:
            used[reservation.name] = max(sum(sizes) - reservation.context_bytes, 0)
    return used


class RunningServers:
    """A snapshot of the other llamafit servers and their memory use.

    Create it before reading free memory. Memory that a server allocates in between is then counted
    twice, which is safer than missing it.
    """

    def __init__(self, launches: Sequence[LaunchRecord], cards: Sequence[NvmlCard]) -> None:
        self.servers = [
            (launch, in_use_bytes(launch, cards))
            for launch in launches
            if launch.reservations and launch.pid != os.getpid() and launch.process()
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
