"""Memory on macOS: the RAM that no program holds, Metal's limit, and what a process uses."""

import contextlib
import ctypes
import re
import subprocess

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


def unused_bytes() -> int | None:
    """Return the RAM that no program holds, or None if `vm_stat` does not tell.

    That is what Activity Monitor shows as free or as cached files. psutil cannot give it: its
    `available` has programs' inactive pages, and lacks the pages of a model that has just run."""
    text = _run_vm_stat()
    page_size = re.search(r"page size of (\d+) bytes", text)
    pages = re.findall(r"^(?:Pages free|Pages purgeable|File-backed pages): +(\d+)", text, re.M)
    if not page_size or len(pages) != 3:
        return None
    return sum(map(int, pages)) * int(page_size[1])


def _run_vm_stat() -> str:
    try:
        return subprocess.check_output(["/usr/bin/vm_stat"], text=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return ""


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
