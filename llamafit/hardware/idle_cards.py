"""How much less than its size an idle card reports as free, on Linux and with no display.

Fitted to what llama-server has listed for real cards; tests/data/idle-cards.toml has the lines.
"""

from llamafit.hardware.machine import Assumptions, Device
from llamafit.units import MIB

# NVIDIA's driver keeps a part for itself, which is larger where the card runs its firmware.
_FIRMWARE_FROM = (7, 5)  # a compute capability
_FIRMWARE_BYTES, _FIRMWARE_SHARE = 330 * MIB, 0.0075
_OLDER_DRIVER_BYTES = 140 * MIB
# CUDA's context grows with the number of cores.
_CONTEXT_BYTES, _CONTEXT_BYTES_PER_TFLOP = 85 * MIB, 4 * MIB
_INTEL_SHARE = 0.1  # Mesa offers nine tenths
_INTEL_ARCHITECTURES = ("xe", "xe2")
_OTHER_BYTES = 140 * MIB  # what AMD's and Intel's drivers keep


def unlisted_bytes(device: Device, size_bytes: int) -> int:
    """For a card like this one that is sold with `size_bytes`."""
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


def size_to_buy_bytes(device: Device, free_bytes: int) -> int:
    """The size at which a card like this one would have so much free."""
    size_bytes = free_bytes
    while (needed_bytes := free_bytes + unlisted_bytes(device, size_bytes)) > size_bytes:
        size_bytes = needed_bytes
    return size_bytes
