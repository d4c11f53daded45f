"""Decides whether a GPU is integrated or discrete.

It uses the best evidence available: a driver's report, then chips.toml, then a guess from its name
and size.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamafit.hardware import chips
from llamafit.hardware.linux import DrmGpu
from llamafit.hardware.machine import Device, Evidence
from llamafit.hardware.nvidia import NvmlCard
from llamafit.units import GIB, MIB

# An AMD card lists its size minus a little that the driver reserves, such as 32,752 or 16,304 MiB.
_CARD_GIB = (4, 6, 8, 10, 12, 16, 20, 24, 30, 32, 45, 48, 64, 128, 192, 256, 288)
_DRIVER_RESERVED_MIB = range(8, 161)
_SAME_BYTES = 128 * MIB


class Kind(NamedTuple):
    integrated: bool
    evidence: Evidence


@dataclass(frozen=True)
class DeviceFacts:
    """Everything that is known about one listed device."""

    device: Device
    listed: Sequence[Device]  # every device of the same list
    ram_bytes: int  # the machine's RAM, ignoring any container limit
    uma: bool | None = None  # what Vulkan logged
    target: str | None = None  # what ROCm logged, unless HSA_OVERRIDE_GFX_VERSION overrides it
    card: NvmlCard | None = None
    drm: DrmGpu | None = None


def kind_of(facts: DeviceFacts) -> Kind:
    return _kind_from_drivers(facts) or _kind_from_table(facts) or _guess_kind(facts)


def _kind(integrated: bool | None, source: str, detail: str) -> Kind | None:
    return None if integrated is None else Kind(integrated, Evidence(source, detail))


def _kind_from_drivers(facts: DeviceFacts) -> Kind | None:
    device, card = facts.device, facts.card
    if device.traits.is_remote:
        return _kind(False, "reported", "it is on another machine")
    # On a system-on-chip NVML reports either no memory or RAM itself.
    if card and card.total_bytes and abs(card.total_bytes - facts.ram_bytes) > _SAME_BYTES:
        return _kind(False, "reported", "NVML reports its memory")
    if chips.is_software(device.backend, device.description):  # Vulkan logs uma: 0 for these
        return _kind(True, "catalogue", "it computes in RAM")
    if facts.uma is not None:
        return _kind(facts.uma, "reported", f"Vulkan logs uma: {facts.uma:d}")
    if card and card.total_bytes is None and _is_all_of_ram(device.total_bytes, facts):
        return _kind(True, "reported", "NVML reports no memory for it")
    if facts.drm:
        pci_id = f"{facts.drm.vendor}:{facts.drm.pci_id}"
        return _kind(facts.drm.integrated, "reported", f"Linux's driver for {pci_id}")
    return None


def _kind_from_table(facts: DeviceFacts) -> Kind | None:
    device = facts.device
    for word in re.findall(r"\w+", device.description):
        if kind := _kind(chips.by_chip(word), "catalogue", f"its chip, {word}"):
            return kind
    vendor, pci_id = chips.vendor_of(device.description), chips.pci_id_in(device.description)
    by_id = chips.by_pci_id(vendor, pci_id) if vendor and pci_id else None
    by_capability = chips.by_capability(device.capability) if device.capability else None
    by_name = chips.by_name(device.description)
    by_target = chips.by_chip(facts.target) if facts.target else None
    # ROCm has no kernels for many iGPUs, so users override the target with a discrete card's.
    if by_target is False and (by_name or _is_half_of_ram(facts)):
        by_target = None
    return (
        _kind(by_id, "catalogue", f"its PCI id, {vendor}:{pci_id}")
        or _kind(by_capability, "catalogue", "its compute capability is a system-on-chip's")
        or _kind(by_target, "catalogue", f"its chip, {facts.target}")
        or _kind(by_name, "catalogue", "its product name")
    )


def _guess_kind(facts: DeviceFacts) -> Kind:
    integrated, detail = _guess_integrated(facts)
    return Kind(integrated, Evidence("assumed", detail))


def _guess_integrated(facts: DeviceFacts) -> tuple[bool, str]:
    device = facts.device
    vendor = chips.vendor_of(device.description)
    if device.traits.has_nvml and not _is_all_of_ram(device.total_bytes, facts):
        return False, "nothing says that it shares RAM"
    if _has_identical_device(facts):
        return False, "it is one of several alike"
    if vendor == chips.AMD and _has_card_size(device) and not _is_half_of_ram(facts):
        return False, "its size is that of a card"
    if vendor != chips.AMD and device.total_bytes > facts.ram_bytes * 1.1:  # AMD has carve-outs
        return False, "it lists more memory than there is RAM"
    if "Graphics" in device.description or (vendor == chips.AMD and _is_half_of_ram(facts)):
        return True, "its name is the one that most integrated GPUs have"
    if not device.traits.has_nvml and _is_all_of_ram(device.total_bytes, facts):
        return True, "it lists about as much memory as there is RAM"
    return False, "nothing says that it shares RAM"


def _has_identical_device(facts: DeviceFacts) -> bool:
    alike = [(other.backend, other.description, other.total_bytes) for other in facts.listed]
    device = facts.device
    return alike.count((device.backend, device.description, device.total_bytes)) > 1


def _has_card_size(device: Device) -> bool:
    if "(TM)" in device.description:  # the Windows driver, which gives every card its full name
        return False
    return any((gib * GIB - device.total_bytes) // MIB in _DRIVER_RESERVED_MIB for gib in _CARD_GIB)


def _is_all_of_ram(size_bytes: int, facts: DeviceFacts) -> bool:
    return not size_bytes or abs(size_bytes - facts.ram_bytes) < facts.ram_bytes / 8


def _is_half_of_ram(facts: DeviceFacts) -> bool:
    """Whether the device lists half of the RAM, which is Linux's default limit for an iGPU."""
    return abs(facts.device.total_bytes * 2 - facts.ram_bytes) < facts.ram_bytes / 200
