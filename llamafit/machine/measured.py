"""Says which hardware this is, and so which of the profile's figures are its own."""

import contextlib
import platform
from collections.abc import Iterable, Sequence
from dataclasses import replace

from llamafit.core.machine import HOST, Device, HardwarePart, Machine, Measurement
from llamafit.core.measurements import UPLOAD_FIGURES, figures_of, with_measurements
from llamafit.core.units import GIB, MIB
from llamafit.machine import profile
from llamafit.machine.cpu import Cpu
from llamafit.machine.nvml import NvmlCard, card_of
from llamafit.machine.profile import Figure, Profile


def with_profile(machine: Machine, cpu: Cpu, cards: Sequence[NvmlCard]) -> Machine:
    """For a machine as it was detected, before any figure of it is replaced."""
    parts = (_host(machine, cpu), *(_device(device, cards) for device in machine.all_devices))
    kept, warnings = profile.load()
    found = [
        Measurement(part.place, name, *figure)
        for part in parts
        for name in figures_of(part.place)
        if (figure := kept.figures.get(_key(part, name), {}).get(name))
    ]
    machine = replace(machine, parts=parts, warnings=(*machine.warnings, *warnings))
    return with_measurements(machine, found) if found else machine


def file_measurements(kept: Profile, machine: Machine, measurements: Iterable[Measurement]) -> None:
    parts = {part.place: part for part in machine.parts}
    for place, name, value, measured_at in measurements:
        figures = kept.figures.setdefault(_key(parts[place], name), {})
        figures[name] = Figure(value, measured_at)


def _key(part: HardwarePart, figure: str) -> str:
    """A card that moves to another slot keeps every figure but its uploads."""
    if figure in UPLOAD_FIGURES:
        return f"{part.description}, {part.link}"
    return part.description


def _host(machine: Machine, cpu: Cpu) -> HardwarePart:
    threads, ram_gib = cpu.logical_cpus, round(machine.ram_total_bytes / GIB)
    return HardwarePart(HOST, f"{_processor_name()}, {threads} threads, {ram_gib} GiB of RAM")


def _processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):  # on x86, and on ARM
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _device(device: Device, cards: Sequence[NvmlCard]) -> HardwarePart:
    # Only CUDA's figures are filed by card and driver. Most other drivers change with the system.
    card = card_of(device, cards) if device.traits.has_nvml else None
    driver = card.driver_version if card else f"of {platform.system()} {platform.release()}"
    description = (
        f"{device.backend} {device.description} ({card.uuid if card else device.name}), "
        f"{device.total_bytes // MIB} MiB, driver {driver}"
    )
    link = f"link of {device.link_gbps:g} GB/s" if device.link_gbps else "unknown link"
    return HardwarePart(device.name, description, link)
