"""The profile's data types, and how figures from `tune` and `check` replace the assumed ones.

The profile keys each figure by a description of the hardware, so the figure no longer applies once
the hardware or its driver changes. `launch/profile.py` reads and writes the file.
"""

import contextlib
import platform
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from msgspec import Struct, field, structs

from llamafit.hardware.cpu import Cpu
from llamafit.hardware.machine import Device, HardwarePart, Machine, Measurement
from llamafit.hardware.nvidia import NvmlCard, card_of
from llamafit.llamacpp.backends import HOST
from llamafit.turn import Turn
from llamafit.units import GIB, MIB, StoredNumber, StoredTime

# Speeds are inputs of the speed model: a bandwidth is the peak rate that would explain the measured
# speed. Do not rename these: the names are stored in the profile and printed in JSON.
HOST_FIGURES = ("ram_gbps", "cpu_tflops")
UPLOAD_FIGURES = ("upload_gbps", "mapped_upload_gbps")  # from pinned RAM, and from a mapped file
DEVICE_FIGURES = ("bandwidth_gbps", "tflops", *UPLOAD_FIGURES, "driver_bytes")

_UNCERTAIN_SCRATCH_BYTES = 64 * MIB
_DOUBTFUL_KILL_S = 7 * 86400
_MIN_VALUE, _MAX_VALUE = 1e-6, 1e12
_MAX_TIME = 32e9  # some platforms cannot print later dates


@dataclass(frozen=True)
class Figure:
    value: float
    measured_at: float  # seconds since 1970
    is_from_launch: bool = False  # seen on a running server, and not by `check` or `tune`


class Winner(Struct, frozen=True):
    """The flags that were fastest for one model, build and hardware."""

    model: str  # only for people who read the file
    choices: dict[str, str]  # flags of llama-server with their values
    ram_weight_bytes: int = field(name="spilled_bytes")  # of the plan that was timed
    measured_at: float
    turn: Turn = Turn()  # the turn that the user tuned for


class ExtraRoom(Struct, frozen=True):
    """Memory that the plans of one model or router leave free in a place where it once lacked."""

    size_bytes: StoredNumber
    # A `kill` may have been another program's. After an `excess` over the plan, nothing failed.
    cause: Literal["error", "kill", "excess"]
    learnt_at: StoredTime

    @property
    def has_expired(self) -> bool:
        return self.cause == "kill" and time.time() - self.learnt_at > _DOUBTFUL_KILL_S


class Profile(Struct):
    figures: dict[str, dict[str, Figure]]  # by hardware, then by name
    winners: dict[str, Winner]
    # By the key of a launch's `Setup`, then by a GPU's identity or `host`.
    rooms: dict[str, dict[str, ExtraRoom]] = field(default_factory=dict)


class LoadedProfile(NamedTuple):
    profile: Profile = Profile({}, {})
    warnings: tuple[str, ...] = ()  # why the file was ignored


def figures_of(place: str) -> tuple[str, ...]:
    return HOST_FIGURES if place == HOST else DEVICE_FIGURES


def is_possible(value: float, measured_at: float) -> bool:
    """Whether a value and a time that were read from a file are plausible."""
    return _MIN_VALUE < value < _MAX_VALUE and 0 <= measured_at < _MAX_TIME


def apply_measurements(machine: Machine, measurements: Iterable[Measurement]) -> Machine:
    """Adds measurements to the machine. A later measurement of a figure replaces an earlier one."""
    latest = {(m.place, m.figure): m for m in (*machine.measurements, *measurements)}
    machine = structs.replace(machine, measurements=tuple(latest.values()))
    assumed = machine.assumptions
    return structs.replace(
        machine,
        devices=tuple(_apply_to_device(machine, device) for device in machine.devices),
        others=tuple(_apply_to_device(machine, device) for device in machine.others),
        assumptions=replace(
            assumed,
            ram_gbps=machine.measured(HOST, "ram_gbps") or assumed.ram_gbps,
            cpu_tflops=machine.measured(HOST, "cpu_tflops") or assumed.cpu_tflops,
        ),
    )


def drop_measurements(machine: Machine, place: str, figures: Collection[str]) -> Machine:
    """Removes measurements that the user has overridden."""
    rest = (m for m in machine.measurements if m.place != place or m.figure not in figures)
    return structs.replace(machine, measurements=tuple(rest))


def _apply_to_device(machine: Machine, device: Device) -> Device:
    if bandwidth_gbps := machine.measured(device.name, "bandwidth_gbps"):
        device = structs.replace(device, bandwidth_gbps=bandwidth_gbps, speed_source="measured")
    return structs.replace(
        device,
        tflops=machine.measured(device.name, "tflops") or device.tflops,
        link_gbps=machine.measured(device.name, "upload_gbps") or device.link_gbps,
    )


def apply_profile(
    machine: Machine, loaded: LoadedProfile, cpu: Cpu, cards: Sequence[NvmlCard]
) -> Machine:
    """Applies the profile's figures. Call it on the detected machine, before any override."""
    parts = (_host_part(machine, cpu), *(_device_part(d, cards) for d in machine.all_devices))
    profile, warnings = loaded
    found = [
        Measurement(part.place, name, figure.value, figure.measured_at)
        for part in parts
        for name in figures_of(part.place)
        if (figure := profile.figures.get(_key(part, name), {}).get(name))
    ]
    machine = structs.replace(machine, parts=parts, warnings=(*machine.warnings, *warnings))
    return apply_measurements(machine, found) if found else machine


def store_measurements(
    profile: Profile, machine: Machine, measurements: Iterable[Measurement]
) -> None:
    parts = {part.place: part for part in machine.parts}
    for place, name, value, measured_at in measurements:
        figures = profile.figures.setdefault(_key(parts[place], name), {})
        figures[name] = Figure(value, measured_at)


def driver_key(machine: Machine, device: Device) -> str | None:
    """Return the profile's key for a device's driver. None unless the machine was detected."""
    parts = (part for part in machine.parts if part.place == device.name)
    return next((_key(part, "driver_bytes") for part in parts), None)


def driver_bytes_after_excess(allowed_bytes: int, excess_bytes: int, scratch_bytes: int) -> int:
    """Return the driver's figure, for a card that held this much more than planned.

    A card reports the driver and the scratch pool as one figure, and the pool may have used less
    than the plan allowed. So a part of the pool's allowance is put down to the driver too."""
    return allowed_bytes + excess_bytes + min(scratch_bytes, _UNCERTAIN_SCRATCH_BYTES)


def _key(part: HardwarePart, figure: str) -> str:
    """The profile's key for a figure. Only upload speeds depend on the card's PCIe slot."""
    if figure in UPLOAD_FIGURES:
        return f"{part.description}, {part.link}"
    return part.description


def _host_part(machine: Machine, cpu: Cpu) -> HardwarePart:
    threads, ram_gib = cpu.logical_cpus, round(machine.ram_total_bytes / GIB)
    return HardwarePart(HOST, f"{_processor_name()}, {threads} threads, {ram_gib} GiB of RAM")


def _processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):  # on x86, and on ARM
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _device_part(device: Device, cards: Sequence[NvmlCard]) -> HardwarePart:
    # Only CUDA figures are keyed by card and driver version. Most other drivers change with the OS.
    card = card_of(device, cards) if device.traits.has_nvml else None
    driver = card.driver_version if card else f"of {platform.system()} {platform.release()}"
    description = (
        f"{device.backend} {device.description} ({card.uuid if card else device.name}), "
        f"{device.total_bytes // MIB} MiB, driver {driver}"
    )
    link = f"link of {device.link_gbps:g} GB/s" if device.link_gbps else "unknown link"
    return HardwarePart(device.name, description, link)
