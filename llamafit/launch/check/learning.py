"""What a check teaches: how much each card's driver really takes beside llama.cpp's buffers."""

import time
from collections.abc import Iterator

from llamafit.core.machine import Device, Measurement
from llamafit.core.units import MIB
from llamafit.launch.check.meter import PoolReading
from llamafit.launch.check.verdict import Verdict
from llamafit.machine import profile
from llamafit.machine.measured import file_measurements
from llamafit.planner.plan import Plan

# A card reports the driver and the scratch pool as one figure, and the plan may have allowed
# more for the pool than it took. Up to this much of that allowance is put down to the driver.
_DOUBTFUL_SCRATCH_BYTES = 64 * MIB


def learn(plan: Plan, verdict: Verdict, survivor: Verdict | None) -> Verdict:
    """`survivor` is the run that lived to its end: `verdict` itself, or one with a wider margin."""
    if not survivor:
        return verdict
    machine = plan.inputs.machine
    found = dict(_measured(plan, survivor))
    if verdict.margin_bytes and not any(_explains_failure(plan, *entry) for entry in found.items()):
        # No card shows the excess, so all that is known is the margin that made up for it.
        for device in plan.placement.devices:
            lacking_bytes = max(verdict.margin_bytes - device.margin_bytes, 0)
            found[device] = _allowed_bytes(plan, device) + lacking_bytes
    # Another model may have made the driver load more of its kernels, so a figure only rises.
    measurements = [
        Measurement(device.name, "driver_bytes", size_bytes, time.time())
        for device, size_bytes in found.items()
        if size_bytes > (machine.measured(device.name, "driver_bytes") or 0)
    ]
    if not measurements:
        return verdict
    saved, warnings = profile.update(lambda kept: file_measurements(kept, machine, measurements))
    return verdict._replace(learnt=tuple(measurements) if saved else (), warnings=tuple(warnings))


def _allowed_bytes(plan: Plan, device: Device) -> int:
    return plan.inputs.machine.driver_bytes(device) - _context_bytes(device)


def _context_bytes(device: Device) -> int:
    """Under --vram, the plan and the reading both include what opening the device takes."""
    return device.context_bytes if device.limited else 0


def _explains_failure(plan: Plan, device: Device, driver_bytes: int) -> bool:
    return driver_bytes > _allowed_bytes(plan, device) + device.margin_bytes


def _measured(plan: Plan, survivor: Verdict) -> Iterator[tuple[Device, int]]:
    devices = {device.name: device for device in plan.inputs.machine.all_devices}
    for reading in survivor.readings:
        device = devices.get(reading.pool.name)
        if not device or reading.measured_bytes is None:
            continue
        pool, allowed_bytes = reading.pool, _allowed_bytes(plan, device)
        least_bytes = allowed_bytes + reading.measured_bytes - pool.planned_bytes
        scratch_bytes = pool.bytes_of("scratch")
        if least_bytes > allowed_bytes:
            yield device, least_bytes + min(scratch_bytes, _DOUBTFUL_SCRATCH_BYTES)
        elif least_bytes + scratch_bytes < allowed_bytes and _is_exact(reading, survivor):
            yield device, least_bytes + scratch_bytes


def _is_exact(reading: PoolReading, verdict: Verdict) -> bool:
    """Whether a reading below the plan can only be the driver's doing, or the scratch pool's."""
    others = (item for item in reading.pool.items if item.kind not in ("driver", "scratch"))
    return not verdict.refused and all(item.source == "measured" for item in others)
