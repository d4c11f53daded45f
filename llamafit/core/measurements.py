"""Puts figures that were measured in the place of those that were assumed or looked up."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from llamafit.core.machine import HOST, Device, Machine, Measurement

# The speeds are in the terms of the speed model: a memory's figure is the peak rate that would
# explain what was measured. These names are in the profile and in JSON, so they stay.
HOST_FIGURES = ("ram_gbps", "cpu_tflops")
UPLOAD_FIGURES = ("upload_gbps", "mapped_upload_gbps")  # from pinned weights, and from the file's
DEVICE_FIGURES = ("bandwidth_gbps", "tflops", *UPLOAD_FIGURES, "driver_bytes")

_LEAST_VALUE, _MOST_VALUE = 1e-6, 1e12
_LAST_TIME = 32e9  # later dates cannot be printed everywhere


def figures_of(place: str) -> tuple[str, ...]:
    return HOST_FIGURES if place == HOST else DEVICE_FIGURES


def is_possible(value: float, measured_at: float) -> bool:
    """For what was read from a file."""
    return _LEAST_VALUE < value < _MOST_VALUE and 0 <= measured_at < _LAST_TIME


def with_measurements(machine: Machine, measurements: Iterable[Measurement]) -> Machine:
    """A later measurement of a figure replaces an earlier one."""
    latest = {(m.place, m.figure): m for m in (*machine.measurements, *measurements)}
    machine = replace(machine, measurements=tuple(latest.values()))
    assumed = machine.assumptions
    return replace(
        machine,
        devices=tuple(_measured_device(machine, device) for device in machine.devices),
        others=tuple(_measured_device(machine, device) for device in machine.others),
        assumptions=replace(
            assumed,
            ram_gbps=machine.measured(HOST, "ram_gbps") or assumed.ram_gbps,
            cpu_tflops=machine.measured(HOST, "cpu_tflops") or assumed.cpu_tflops,
        ),
    )


def without_measurements(machine: Machine, place: str, figures: Collection[str]) -> Machine:
    """For figures that the user has overruled."""
    kept = (m for m in machine.measurements if m.place != place or m.figure not in figures)
    return replace(machine, measurements=tuple(kept))


def _measured_device(machine: Machine, device: Device) -> Device:
    if bandwidth_gbps := machine.measured(device.name, "bandwidth_gbps"):
        device = replace(device, bandwidth_gbps=bandwidth_gbps, speed_source="measured")
    return replace(
        device,
        tflops=machine.measured(device.name, "tflops") or device.tflops,
        link_gbps=machine.measured(device.name, "upload_gbps") or device.link_gbps,
    )
