"""Notices a driver that moves a full card's memory to RAM, where another fails the allocation.

The server then runs on and logs nothing, but is many times slower.
"""

import contextlib
from collections.abc import Iterator, Sequence

import psutil

from llamafit.core.machine import HOST
from llamafit.core.units import MIB, format_size
from llamafit.launch.check.meter import PoolReading
from llamafit.machine import windows
from llamafit.planner.plan import PROBED_KINDS, Plan

_NOISE_BYTES = 128 * MIB
_STAGING_BYTES = 256 * MIB  # assumed: the shared memory that a driver keeps for its own uploads
_WINDOWS_ADVICE = (
    'To make NVIDIA\'s driver fail instead, set "CUDA - Sysmem Fallback Policy" to '
    '"Prefer No Sysmem Fallback" in its control panel.'
)


def spill_found(plan: Plan, readings: Sequence[PoolReading], pid: int) -> str | None:
    """While the server still runs: what was seen, if it shows a spill."""
    sizes = [sum(_missing_from_cards(plan, readings)), _unplanned_shared_bytes(plan, pid)]
    if max(sizes) < _NOISE_BYTES:
        return None
    seen = (
        f"The GPU driver spilled at least {format_size(max(sizes))} to shared memory in RAM, "
        "which makes the server many times slower."
    )
    return f"{seen} {_WINDOWS_ADVICE}" if plan.inputs.machine.is_windows else seen


def _missing_from_cards(plan: Plan, readings: Sequence[PoolReading]) -> Iterator[int]:
    """A card cannot hold less than the buffers that the server itself has reported for it."""
    for pool, measured_bytes in readings if plan.measured else ():
        if not pool.device or pool.device.traits.is_remote or measured_bytes is None:
            continue
        # Without NVML there is only the server's list, which on Windows leaves out other programs.
        if pool.device.uuid or not plan.inputs.machine.is_windows:
            # Under --vram, the reading includes the context.
            context_bytes = pool.device.context_bytes if pool.device.limited else 0
            yield max(pool.bytes_of(*PROBED_KINDS) + context_bytes - measured_bytes, 0)


def _unplanned_shared_bytes(plan: Plan, pid: int) -> int:
    """Windows counts pinned buffers as shared memory too, and all that an iGPU has."""
    machine = plan.inputs.machine
    if machine.system != "windows" or machine.has_unified_memory:
        return 0
    pids = {pid}
    with contextlib.suppress(psutil.Error):
        pids |= {child.pid for child in psutil.Process(pid).children(recursive=True)}
    kinds = ("weights", "compute", "output", "scratch", "draft", "projector")
    pinned_bytes = sum(plan.tally[HOST, kind] for kind in kinds) - plan.mapped_bytes
    return (windows.shared_gpu_bytes(pids) or 0) - pinned_bytes - _STAGING_BYTES
