"""Memory on macOS: the available RAM, Metal's limit, and the memory use of a process."""

import contextlib
import ctypes
from typing import Protocol

from llamafit.units import GIB, MIB

# (Minimum RAM, recommendedMaxWorkingSetSize as a share of RAM). These reproduce what llama-server
# lists on macOS 26 for 8, 16, 24, 32, 48, 64, 128, 256 and 512 GiB.
_METAL_SHARES = (
    (512 * GIB, 29 / 32),
    (256 * GIB, 0.87),
    (128 * GIB, 0.84),
    (64 * GIB, 0.81),
    (32 * GIB, 0.78),
    (16 * GIB, 0.74),
    (0, 2 / 3),
)


class _ResourceUsage(ctypes.Structure):
    """struct rusage_info_v0"""

    _fields_ = [
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier_counters", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("start_and_exit_times", ctypes.c_uint64 * 2),
    ]


class PageCounts(Protocol):
    """psutil.virtual_memory() on macOS."""

    @property
    def available(self) -> int: ...  # free, speculative and inactive pages

    @property
    def active(self) -> int: ...


def available_bytes(memory: PageCounts) -> int:
    """The RAM that is neither wired nor compressed, which the kernel can drop or compress.

    This is the kernel's AVAILABLE_NON_COMPRESSED_MEMORY, the basis of kern.memorystatus_level and
    of the free percentage that `memory_pressure` prints.
    """
    return memory.available + memory.active


def default_metal_limit_bytes(ram_bytes: int) -> int:
    """Metal's default limit, for when no server can list the actual (possibly raised) limit."""
    share = next(share for min_ram_bytes, share in _METAL_SHARES if ram_bytes >= min_ram_bytes)
    return int(ram_bytes * share) // MIB * MIB


def footprint_bytes(pid: int) -> int | None:
    """A process's "Memory" in Activity Monitor.

    It includes Metal's buffers, but not mapped files.
    """
    usage = _ResourceUsage()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL("/usr/lib/libproc.dylib").proc_pid_rusage(pid, 0, ctypes.byref(usage))
    return usage.phys_footprint or None
