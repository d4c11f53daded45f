"""Estimates the memory that the driver uses on an idle card, on Linux and with no display.

The constants are fitted to what llama-server listed for real cards: see tests/data/idle-cards.toml.
"""

from llamafit.hardware.machine import Assumptions, Device
from llamafit.units import MIB

# NVIDIA's driver reserves some memory, and more on cards that run its firmware.
_FIRMWARE_FROM = (7, 5)  # a compute capability
_FIRMWARE_BYTES, _FIRMWARE_SHARE = 330 * MIB, 0.0075
_OLDER_DRIVER_BYTES = 140 * MIB
# CUDA's context grows with the number of cores.
_CONTEXT_BYTES, _CONTEXT_BYTES_PER_TFLOP = 85 * MIB, 4 * MIB
_INTEL_SHARE = 0.1  # Mesa exposes 90% of the memory
_INTEL_ARCHITECTURES = ("xe", "xe2")
_OTHER_BYTES = 140 * MIB  # reserved by AMD's and Intel's drivers


def idle_use_bytes(device: Device, size_bytes: int) -> int:
    """The nominal size minus the listed free memory, for such a card with `size_bytes` of VRAM."""
    if device.architecture in _INTEL_ARCHITECTURES:
        return _OTHER_BYTES + int(size_bytes * _INTEL_SHARE)
    if not device.capability and not device.traits.has_nvml:
        return _OTHER_BYTES
    driver_bytes = _OLDER_DRIVER_BYTES
    if (device.capability or _FIRMWARE_FROM) >= _FIRMWARE_FROM:
        driver_bytes = _FIRMWARE_BYTES + int(size_bytes * _FIRMWARE_SHARE)
    if not device.traits.has_nvml:
        return driver_bytes
    if not device.tflops:
        return driver_bytes + Assumptions().cuda_context_bytes
    return driver_bytes + _CONTEXT_BYTES + int(device.tflops * _CONTEXT_BYTES_PER_TFLOP)


def nominal_size_bytes(device: Device, free_bytes: int) -> int:
    """The nominal size that such a card needs in order to list `free_bytes` as free."""
    size_bytes = free_bytes
    while (needed_bytes := free_bytes + idle_use_bytes(device, size_bytes)) > size_bytes:
        size_bytes = needed_bytes
    return size_bytes
