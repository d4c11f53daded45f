"""Reads NVIDIA cards through NVML, and builds the variables that hide cards from CUDA or ROCm.

A missing driver, or a missing NVML function, is not an error.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pynvml as nvml

from llamafit.hardware.machine import Device
from llamafit.hardware_options import Link


@dataclass(frozen=True)
class NvmlCard:
    name: str
    uuid: str | None
    total_bytes: int | None  # None where the card has no memory of its own
    free_bytes: int | None
    capability: tuple[int, int] | None = None
    bandwidth_gbps: float | None = None
    drives_display: bool = False
    process_bytes: tuple[tuple[int, int], ...] = ()  # (pid, bytes)
    tflops: float | None = None
    link: Link | None = None
    driver_version: str | None = None
    busy_percent: int = 0  # of the last second or less
    bar_bytes: int | None = None  # the most of its memory that the CPU can map


def card_of(device: Device, cards: Iterable[NvmlCard]) -> NvmlCard | None:
    return next((card for card in cards if device.uuid and card.uuid == device.uuid), None)


def match_by_name(names: Iterable[str], cards: Sequence[NvmlCard]) -> list[NvmlCard | None]:
    """For each name, the first card with that name that is not matched yet."""
    matched: list[NvmlCard | None] = []
    for name in names:
        unmatched = (card for card in cards if not any(card is taken for taken in matched))
        matched.append(next((card for card in unmatched if card.name == name), None))
    return matched


def read_cards() -> list[NvmlCard]:
    """Every NVIDIA card in PCI order, regardless of CUDA_VISIBLE_DEVICES."""

    def try_call(function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except (nvml.NVMLError, OSError, ValueError):
            return None

    def read(handle: object) -> NvmlCard:
        memory = try_call(nvml.nvmlDeviceGetMemoryInfo, handle)
        bus_bits = try_call(nvml.nvmlDeviceGetMemoryBusWidth, handle)
        clock_mhz = try_call(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_MEM)
        # A Vulkan program may be in either list, or in both.
        processes = [
            *(try_call(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []),
            *(try_call(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []),
        ]
        process_bytes = {p.pid: p.usedGpuMemory for p in processes if p.usedGpuMemory}
        cores = try_call(nvml.nvmlDeviceGetNumGpuCores, handle)
        core_mhz = try_call(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_SM)
        # An idle link drops to a lower generation, and the card's own width may exceed its slot's.
        generation = try_call(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
        lanes = try_call(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
        utilization = try_call(nvml.nvmlDeviceGetUtilizationRates, handle)
        bar = try_call(nvml.nvmlDeviceGetBAR1MemoryInfo, handle)
        return NvmlCard(
            name=try_call(nvml.nvmlDeviceGetName, handle) or "",
            uuid=try_call(nvml.nvmlDeviceGetUUID, handle),
            total_bytes=memory.total if memory else None,
            free_bytes=memory.free if memory else None,
            capability=try_call(nvml.nvmlDeviceGetCudaComputeCapability, handle),
            bandwidth_gbps=bus_bits / 8 * clock_mhz * 2 / 1000 if bus_bits and clock_mhz else None,
            drives_display=bool(try_call(nvml.nvmlDeviceGetDisplayActive, handle)),
            process_bytes=tuple(process_bytes.items()),
            tflops=round(cores * 2 * core_mhz / 1e6, 1) if cores and core_mhz else None,
            link=Link(generation, lanes) if generation and lanes else None,
            driver_version=try_call(nvml.nvmlSystemGetDriverVersion),
            busy_percent=utilization.gpu if utilization else 0,
            bar_bytes=bar.bar1Total if bar else None,
        )

    try_call(nvml.nvmlInit)  # if this fails, so does the count
    try:
        count = try_call(nvml.nvmlDeviceGetCount) or 0
        handles = [try_call(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        return [read(handle) for handle in handles if handle]
    finally:
        try_call(nvml.nvmlShutdown)


def visible_devices_variables(
    indices: Sequence[int], environment: Mapping[str, str]
) -> dict[str, str]:
    """The environment variables that make only these cards visible.

    `indices` refer to the cards that are visible in `environment`.
    """
    changed = {}
    # ROCm reads its own variable first, and CUDA's when that is unset.
    own = ["HIP_VISIBLE_DEVICES"] if environment.get("HIP_VISIBLE_DEVICES") else []
    for variable in ("CUDA_VISIBLE_DEVICES", *own):
        entries = [entry.strip() for entry in environment.get(variable, "").split(",") if entry]
        kept = [entries[index] if index < len(entries) else str(index) for index in indices]
        changed[variable] = ",".join(kept) or "-1"  # Windows drops a variable that is empty
    return changed
