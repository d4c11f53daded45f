"""What Windows knows of the RAM that the firmware hides from it."""

import ctypes

from llamafit.core.units import KIB


def installed_ram_bytes() -> int | None:
    """The modules in the firmware's tables, a carve-out included. None if they are malformed."""
    kibibytes = ctypes.c_ulonglong()
    try:
        kernel = vars(ctypes)["WinDLL"]("kernel32")
        answered = kernel.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
    except (KeyError, AttributeError, OSError):
        return None
    return kibibytes.value * KIB if answered else None
