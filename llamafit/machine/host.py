"""The RAM that a new process can count on: the machine's, bounded by its cgroups."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from llamafit.core.units import GIB, MIB
from llamafit.machine import macos, windows


class Ram(NamedTuple):
    total_bytes: int
    usable_bytes: int
    # The machine's own figures, whatever a container allows, or 0 where they are not known.
    system_bytes: int = 0
    available_bytes: int = 0
    installed_bytes: int = 0  # with what the firmware hides from the system

    @property
    def visible_bytes(self) -> int:
        return self.system_bytes or self.total_bytes


def physical_cores() -> int | None:
    return psutil.cpu_count(logical=False)


def reserve_bytes(total_bytes: int) -> int:
    """What is kept back for the rest of the machine."""
    return min(max(total_bytes // 10, GIB), 8 * GIB)


def detect_ram(root: Path = Path("/"), platform: str = sys.platform) -> Ram:
    memory = psutil.virtual_memory()
    available = memory.available
    if platform == "darwin":
        available = macos.available_bytes(memory)
    installed = windows.installed_ram_bytes() if platform == "win32" else None
    total, usable = memory.total, available - reserve_bytes(memory.total)
    for limit, used in _cgroups(root):
        if limit < memory.total:  # a container has little else in it to keep memory for
            total = min(total, limit)
            usable = min(usable, limit - used - min(max(limit // 50, 32 * MIB), GIB))
    return Ram(total, max(usable, 0), memory.total, available, installed or 0)


def cgroup_folders(root: Path) -> Iterator[tuple[Path, int]]:
    """The folder and the version of each memory cgroup above this process, the nearest first."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if "memory" in controllers.split(","):
            mount, version = "sys/fs/cgroup/memory", 1
        elif not controllers:
            mount, version = "sys/fs/cgroup", 2
        else:
            continue
        group = Path(path.lstrip("/"))
        for above in (group, *group.parents):
            yield root / mount / above, version


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the unreclaimable use of each cgroup above this process."""
    for folder, version in cgroup_folders(root):
        if version == 1:
            usage, prefix, limits = "memory.usage_in_bytes", "total_", ["memory.limit_in_bytes"]
        else:  # past memory.high, a process crawls
            usage, prefix, limits = "memory.current", "", ["memory.max", "memory.high"]
        for limit in limits:
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limit_bytes = int((folder / limit).read_text())
                yield limit_bytes, _unreclaimable_bytes(folder, usage, prefix)


def _unreclaimable_bytes(folder: Path, usage: str, prefix: str) -> int:
    used = 0
    with contextlib.suppress(OSError, ValueError):
        used = int((folder / usage).read_text())
        for line in (folder / "memory.stat").read_text().splitlines():
            name, count = line.split()
            if name in (f"{prefix}active_file", f"{prefix}inactive_file"):
                used -= int(count)
    return max(used, 0)


def private_bytes(process: psutil.Process) -> int:
    """What a process and its children hold that the system cannot drop and read again."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += _private_bytes(member)
    return total


def _private_bytes(process: psutil.Process) -> int:
    try:
        lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
    except OSError:
        return int(process.memory_info().rss)  # not Linux: mapped files count too
    wanted = (b"RssAnon:", b"RssShmem:")  # pinned buffers are shared memory
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(wanted))
