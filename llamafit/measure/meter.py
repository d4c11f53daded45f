"""Measures a running server's peak memory use in each pool, and detects a driver's spill.

When a GPU is full, some drivers move its memory to RAM instead of failing the allocation. The
server then keeps running and logs nothing, but is many times slower.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from llamafit.hardware import windows
from llamafit.hardware.launch_record import LaunchRecord
from llamafit.hardware.listing import parse_listing
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import NvmlCard, read_cards
from llamafit.hardware.reservations import resident_bytes
from llamafit.llamacpp.backends import HOST
from llamafit.memory.account import PROBED_KINDS
from llamafit.planner.plan import Plan, Pool
from llamafit.units import MIB, format_size

_INTERVAL_S = 0.02
_ROUNDS_PER_NVML = 10  # VRAM use stays at its peak, but a peak in RAM may be brief

_NOISE_BYTES = 128 * MIB
_STAGING_BYTES = 256 * MIB  # assumed: the shared memory that a driver keeps for its own uploads
_WINDOWS_ADVICE = (
    'To make NVIDIA\'s driver fail instead, set "CUDA - Sysmem Fallback Policy" to '
    '"Prefer No Sysmem Fallback" in its control panel.'
)


class PoolReading(NamedTuple):
    pool: Pool
    measured_bytes: int | None  # None if the system does not report it

    @property
    def excess_bytes(self) -> int:
        return max((self.measured_bytes or 0) - self.pool.planned_bytes, 0)

    @property
    def over(self) -> bool:
        """True if usage exceeds the plan plus its margin, or for RAM all that was available."""
        pool = self.pool
        spare_bytes = pool.available_bytes - pool.planned_bytes if pool.name == HOST else 0
        return self.excess_bytes > max(pool.margin_bytes, spare_bytes)


class MemoryMeter:
    def __init__(self, launch: LaunchRecord, cards_before: Sequence[NvmlCard]) -> None:
        self.launch, self.peaks = launch, dict[str, int]()
        self._free_before = {card.uuid: card.free_bytes for card in cards_before}

    def sample(self, cards: Sequence[NvmlCard]) -> None:
        used = resident_bytes(self.launch, cards)
        free = {card.uuid: card.free_bytes for card in cards}
        for reservation in self.launch.reservations:
            size = used[reservation.name]
            before = self._free_before.get(reservation.identity)
            now = free.get(reservation.identity)
            # NVML gives no figure per process on Windows, or for a container's PIDs.
            if size is None and before and now is not None:
                size = max(before - now - reservation.context_bytes, 0)
            if size is not None:
                self.peaks[reservation.name] = max(self.peaks.get(reservation.name, 0), size)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Samples in a background thread for the duration of the block."""
        stop = threading.Event()

        def loop() -> None:
            while not stop.is_set():
                self.sample(read_cards() if any(self._free_before) else ())
                for _ in range(_ROUNDS_PER_NVML):
                    if not stop.wait(_INTERVAL_S):
                        self.sample(())

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def finish(self, plan: Plan, list_devices: Callable[[Mapping[str, str]], str]) -> None:
        """Takes the last sample. Call it while the server is still running.

        For a GPU without NVML, the usage is the drop in its free memory."""
        self.sample(read_cards())
        unmeasured = [d for d in plan.placement.devices if d.name not in self.peaks]
        if unmeasured := [d for d in unmeasured if not d.integrated and not d.limited]:
            listed = [entry.device for entry in parse_listing(list_devices({}))]
            free = {device.name: device.free_bytes for device in listed if device.can_open}
            for device in unmeasured:
                before = device.free_bytes + device.reserved_bytes
                if (drop := before - free.get(device.name, before)) > 0:
                    self.peaks[device.name] = drop

    def readings(self, plan: Plan) -> list[PoolReading]:
        shared = [each for each in self.launch.reservations if each.pool == HOST]
        # If an integrated GPU reports nothing, assume its planned size, unless its buffers are
        # already counted in the process's memory.
        host_bytes = 0
        for reservation in shared:
            in_process = _in_process(plan, reservation.name)
            unreported_bytes = reservation.mapped_bytes if in_process else reservation.planned_bytes
            host_bytes += self.peaks.get(reservation.name, unreported_bytes)
        peaks = self.peaks | {HOST: host_bytes}
        return [PoolReading(pool, peaks.get(pool.name)) for pool in plan.pools if pool.items]


def _in_process(plan: Plan, name: str) -> bool:
    """True if this place's buffers are the process's memory or mapped file, as with Metal.

    The same is true of a software device."""
    device = next((device for device in plan.placement.devices if device.name == name), None)
    return not device or device.traits.wraps_mapped_file or "llvmpipe" in device.description


def spill_found(plan: Plan, readings: Sequence[PoolReading], pid: int) -> str | None:
    """A message if the driver spilled VRAM to RAM. Call it while the server is still running."""
    sizes = [sum(_missing_from_cards(plan, readings)), _unplanned_shared_bytes(plan, pid)]
    return spill_text(max(sizes), plan.inputs.machine.is_windows)


def spill_text(size_bytes: int, is_windows: bool) -> str | None:
    """Word a spill of this size, or return None if it is only noise."""
    if size_bytes < _NOISE_BYTES:
        return None
    seen = (
        f"The GPU driver spilled at least {format_size(size_bytes)} to shared memory in RAM, "
        "which makes the server many times slower."
    )
    return f"{seen} {_WINDOWS_ADVICE}" if is_windows else seen


def _missing_from_cards(plan: Plan, readings: Sequence[PoolReading]) -> Iterator[int]:
    """For each GPU, how far its reading is below the buffer sizes that the probe reported."""
    for pool, measured_bytes in readings if plan.measured else ():
        if not pool.device or pool.device.traits.is_remote or measured_bytes is None:
            continue
        # Without NVML the reading comes from --list-devices, which on Windows omits other programs.
        if pool.device.uuid or not plan.inputs.machine.is_windows:
            context_bytes = included_context_bytes(pool.device)
            yield max(pool.bytes_of(*PROBED_KINDS) + context_bytes - measured_bytes, 0)


def included_context_bytes(device: Device) -> int:
    """The driver context that the plan and the reading both include, which is only under --vram."""
    return device.context_bytes if device.limited else 0


def _unplanned_shared_bytes(plan: Plan, pid: int) -> int:
    """The process's shared GPU memory on Windows, beyond what the plan explains.

    Windows also counts pinned buffers, and all memory of an integrated GPU, as shared."""
    machine = plan.inputs.machine
    if machine.system != "windows" or machine.has_unified_memory:
        return 0
    pids = {pid}
    with contextlib.suppress(psutil.Error):
        pids |= {child.pid for child in psutil.Process(pid).children(recursive=True)}
    kinds = ("weights", "compute", "output", "scratch", "draft", "projector")
    pinned_bytes = sum(plan.usage[HOST, kind] for kind in kinds) - plan.mapped_bytes
    return shared_bytes_beyond(pinned_bytes, pids)


def shared_bytes_beyond(pinned_bytes: int, pids: Collection[int]) -> int:
    return (windows.shared_gpu_bytes(pids) or 0) - pinned_bytes - _STAGING_BYTES
