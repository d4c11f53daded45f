"""The RAM that a running server holds, apart from the pages of mapped files."""

import contextlib
import sys
from pathlib import Path

import psutil

from llamafit.machine import macos, windows


def private_bytes(process: psutil.Process) -> int:
    """What a process and its children hold that the system cannot drop and read again."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += _private_bytes(member)
    return total


def _private_bytes(process: psutil.Process) -> int:
    if sys.platform == "win32":
        # Of these two, the first counts mapped files and the second what is on the GPU.
        resident, committed = process.memory_info()[:2]
        return windows.private_working_set_bytes(process.pid) or min(resident, committed)
    if sys.platform == "darwin":
        return macos.footprint_bytes(process.pid) or 0
    try:
        lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
    except OSError:
        return int(process.memory_info().rss)  # another system, where mapped files count too
    wanted = (b"RssAnon:", b"RssShmem:")  # pinned buffers are shared memory
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(wanted))
