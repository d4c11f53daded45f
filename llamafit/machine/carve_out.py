"""RAM that the firmware has set aside for an AMD iGPU, and that the system does not count."""

from dataclasses import replace

from llamafit.core.machine import CarveOut, Device, Evidence
from llamafit.core.units import GIB, MIB
from llamafit.machine.host import Ram
from llamafit.machine.sysfs import DrmGpu

_LEAST_BYTES = GIB  # a smaller one goes to the desktop
_STEP_BYTES = 512 * MIB  # the firmware keeps a few hundred MiB for itself as well
_DESKTOP_BYTES = GIB  # assumed to be in use where nothing tells

# What firmware offers, and what such machines are sold with.
_OFFERED_GIB = (96, 64, 48, 32, 24, 16, 8)
_SOLD_GIB = (16, 24, 32, 48, 64, 96, 128)


def with_carve_out(device: Device, ram: Ram, drm: DrmGpu | None) -> Device:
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
