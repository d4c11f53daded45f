"""Tells from a process's state whether it is on its way out, and may still hold memory."""

import contextlib
import signal
from collections.abc import Iterable
from pathlib import Path

import psutil

_PF_EXITING = 0x4  # among the flags of /proc/PID/stat


def is_exiting(process: psutil.Process) -> bool:
    """True while the kernel takes the process apart, which is slow if it has much memory.

    A zombie holds nothing, unless it only stands for threads that are still exiting."""
    if process.status() == psutil.STATUS_ZOMBIE:
        return psutil.LINUX and process.num_threads() > 1
    with contextlib.suppress(OSError):
        after_name = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return psutil.LINUX and bool(int(after_name[6]) & _PF_EXITING)
    return False


def has_pending_stop(process: psutil.Process) -> bool:
    """True if a signal that ends it has yet to be delivered, as to a process inside a driver."""
    if not psutil.LINUX:
        return False
    return _mask_has(process, b"ShdPnd", (signal.SIGINT, signal.SIGTERM, signal.SIGKILL))


def catches_sigterm(process: psutil.Process) -> bool:
    """False where the system does not tell."""
    return psutil.LINUX and _mask_has(process, b"SigCgt", (signal.SIGTERM,))


def _mask_has(process: psutil.Process, field: bytes, signals: Iterable[int]) -> bool:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_bytes().splitlines():
            name, _, mask = line.partition(b":")
            if name == field:
                return any(int(mask, 16) & (1 << (number - 1)) for number in signals)
    return False
