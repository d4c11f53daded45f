"""Completes the server's list of devices from NVML, from Linux's drivers and from the tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llamafit.hardware import chips
from llamafit.hardware.kinds import DeviceFacts, Kind, kind_of
from llamafit.hardware.linux import DrmGpu, gpu_listed_as
from llamafit.hardware.listing import ListedDevice
from llamafit.hardware.machine import WIDE_MARGIN_BYTES, Assumptions, CarveOut, Device, Evidence
from llamafit.hardware.nvidia import NvmlCard
from llamafit.hardware.ram import Ram
from llamafit.hardware.selection import given_evidence, set_kind
from llamafit.llamacpp.backends import DEFAULT_BACKEND, device_name
from llamafit.units import GIB, MIB

_CONTEXT_SIZES = range(64 * MIB, GIB)  # what opening a card can take; public logs have 105 to 560
_SAME_TOTAL_BYTES = 256 * MIB

_LEAST_BYTES = GIB  # a smaller one goes to the desktop
_STEP_BYTES = 512 * MIB  # the firmware keeps a few hundred MiB for itself as well
_DESKTOP_BYTES = GIB  # assumed to be in use where nothing tells

# What firmware offers, and what such machines are sold with.
_OFFERED_GIB = (96, 64, 48, 32, 24, 16, 8)
_SOLD_GIB = (16, 24, 32, 48, 64, 96, 128)


class SystemReadings(NamedTuple):
    """What the system says, apart from the server."""

    system: str
    ram: Ram
    cards: Mapping[str, NvmlCard]  # by the name of the device
    drm_gpus: list[DrmGpu]
    environment: Mapping[str, str]


def guess_listing(cards: Sequence[NvmlCard]) -> list[Device]:
    """What a CUDA build would list, for when there is no llama-server to ask."""
    return [
        Device(
            device_name(DEFAULT_BACKEND, index),
            card.name,
            card.total_bytes or 0,
            max((card.free_bytes or 0) - Assumptions().cuda_context_bytes, 0),
        )
        for index, card in enumerate(cards)
    ]


def describe(
    listed: Sequence[ListedDevice], readings: SystemReadings, overruled: Mapping[str, bool]
) -> list[Device]:
    """The GPUs of the list. `overruled` has the kinds that the user gave, True for integrated."""
    devices = [entry.device for entry in listed]
    described = []
    for entry in listed:
        card = readings.cards.get(entry.device.name)
        device = _with_card(entry.device, card, readings.system)
        drm = gpu_listed_as(device.description, device.total_bytes, readings.drm_gpus)
        target = None if "HSA_OVERRIDE_GFX_VERSION" in readings.environment else device.target
        if (given := overruled.get(device.name)) is not None:
            kind = Kind(given, given_evidence(given))
        else:
            ram_bytes = readings.ram.visible_bytes
            kind = kind_of(DeviceFacts(device, devices, ram_bytes, entry.uma, target, card, drm))
        device = set_kind(device, *kind)
        if device.integrated:
            device = _sized_as_integrated(device, drm, readings)
        elif card:
            device = _sized_by_card(device, card, readings.system)
        elif drm and drm.vram_bytes:
            device = _sized_by_amdgpu(device, drm, readings.drm_gpus)
        if device.total_bytes or not device.can_open:
            described.append(device)
    return described


def _with_card(device: Device, card: NvmlCard | None, system: str) -> Device:
    shows_desktop = system in ("windows", "wsl") or (card is not None and card.drives_display)
    return replace(
        device,
        context_bytes=Assumptions().cuda_context_bytes if device.traits.has_nvml else 0,
        margin_bytes=WIDE_MARGIN_BYTES if shows_desktop else device.margin_bytes,
        capability=(card and card.capability) or device.capability,
        uuid=card.uuid if card else None,
    )


def _sized_by_card(device: Device, card: NvmlCard, system: str) -> Device:
    """The server's figure may leave out other programs, as on Windows, or be RAM's, as with
    managed memory. NVML's does neither, but is from before the server opened the card."""
    if card.total_bytes is None or card.free_bytes is None:
        return device
    free_once_open = card.free_bytes - device.context_bytes
    if not device.can_open:  # this may be below zero: what a process would lack to open it
        return replace(device, total_bytes=card.total_bytes, free_bytes=free_once_open)
    difference = card.free_bytes - device.free_bytes
    if device.traits.has_nvml and system == "linux" and difference in _CONTEXT_SIZES:
        return replace(device, context_bytes=difference)
    return replace(device, free_bytes=max(min(device.free_bytes, free_once_open), 0))


def _sized_by_amdgpu(device: Device, drm: DrmGpu, gpus: Sequence[DrmGpu]) -> Device:
    """ROCm's figure leaves out what the desktop and Vulkan programs hold."""
    device = replace(device, gtt_bytes=drm.gtt_bytes or None)
    if len([gpu for gpu in gpus if gpu.vram_bytes == drm.vram_bytes]) > 1:
        return device  # it may be the other card of this size
    if abs(drm.vram_bytes - device.total_bytes) > _SAME_TOTAL_BYTES:
        return device
    free_bytes = max(drm.vram_bytes - drm.vram_used_bytes, 0)
    return replace(device, free_bytes=min(device.free_bytes, free_bytes))


def _sized_as_integrated(device: Device, drm: DrmGpu | None, readings: SystemReadings) -> Device:
    ram, total = readings.ram, device.total_bytes
    if not total and device.kind_is_guessed:
        return device
    # CUDA lists RAM's free memory, which is counted there. Others list nothing at all.
    if device.traits.has_nvml or not total:
        total = total or ram.total_bytes
        return replace(device, total_bytes=total, free_bytes=total, can_open=True)
    # Managed memory comes from RAM, whatever the firmware has set aside.
    is_managed = "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in readings.environment
    if is_managed and device.traits.has_cuda_kernels:
        return replace(device, total_bytes=ram.total_bytes, free_bytes=ram.total_bytes)
    if chips.vendor_of(device.description) == chips.AMD:
        return detect_carve_out(device, ram, drm)
    return device


def detect_carve_out(device: Device, ram: Ram, drm: DrmGpu | None) -> Device:
    """The device with its carve-out, if it has one, and with a limit that it can really reach."""
    if drm and drm.vram_bytes:
        found = _from_driver(device, drm)
    elif ram.installed_bytes:
        size = (ram.installed_bytes - ram.visible_bytes) // _STEP_BYTES * _STEP_BYTES
        evidence = Evidence("reported", "installed RAM less what Windows sees")
        found = _from_listing(device, min(size, device.total_bytes), ram, evidence)
    else:
        evidence = Evidence("assumed", "RAM alone does not explain its size")
        found = _from_listing(device, _guessed_bytes(device, ram.visible_bytes), ram, evidence)
    if not found or found.total_bytes < _LEAST_BYTES:
        return device
    limit_bytes = device.free_bytes if _borrows_ram(device, found, ram) else found.free_bytes
    return replace(device, carve_out=found, free_bytes=max(limit_bytes, found.free_bytes))


def _from_driver(device: Device, drm: DrmGpu) -> CarveOut | None:
    # Where an iGPU may borrow more than was set aside, the kernel gives ROCm only what it borrows.
    lists_loan = drm.gtt_bytes > drm.vram_bytes and _is_about(device.total_bytes, drm.gtt_bytes)
    if lists_loan and device.traits.has_one_memory_kind:
        return None
    free_bytes = max(drm.vram_bytes - drm.vram_used_bytes, 0)
    return CarveOut(drm.vram_bytes, free_bytes, Evidence("reported", "Linux's amdgpu driver"))


def _from_listing(device: Device, size_bytes: int, ram: Ram, evidence: Evidence) -> CarveOut:
    used_bytes = device.total_bytes - device.free_bytes
    # Some ROCm builds list the system's available RAM as free, which says nothing of a carve-out.
    lists_ram = device.traits.has_one_memory_kind and _is_about(
        device.free_bytes, ram.available_bytes
    )
    if lists_ram and device.free_bytes < size_bytes * 3 // 4:
        used_bytes = _DESKTOP_BYTES
    return CarveOut(size_bytes, max(size_bytes - used_bytes, 0), evidence)


def _borrows_ram(device: Device, carve_out: CarveOut, ram: Ram) -> bool:
    if _is_about(device.total_bytes, carve_out.total_bytes):
        return False
    # With 96 of 128 GiB set aside, ROCm on Windows listed 108 GiB and failed to allocate 97.
    return not (device.traits.has_one_memory_kind and carve_out.total_bytes > 2 * ram.visible_bytes)


def _guessed_bytes(device: Device, ram_bytes: int) -> int:
    """The largest carve-out that explains the listed size, in a machine of a size that is sold."""
    total = device.total_bytes
    for size in (gib * GIB for gib in _OFFERED_GIB):
        is_sold = any(0.94 <= (ram_bytes + size) / (gib * GIB) <= 1.001 for gib in _SOLD_GIB)
        alone = device.traits.has_one_memory_kind and total == size and size > ram_bytes / 2
        with_default_loan = _is_about(total, size + ram_bytes // 2, 0.01)
        with_other_loan = total > ram_bytes * 1.1 and 0 <= total - size <= ram_bytes
        if is_sold and (alone or with_default_loan or with_other_loan):
            return size
    return 0


def _is_about(size_bytes: int, other_bytes: int, tolerance: float = 0.02) -> bool:
    return abs(size_bytes - other_bytes) <= other_bytes * tolerance
