"""How much RAM a new process can use or lock, and how much a running process uses."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from llamafit.hardware import macos, windows
from llamafit.hardware.linux import cgroup_folders, read_attribute
from llamafit.units import GIB, MIB

_ARC_STATISTICS = "proc/spl/kstat/zfs/arcstats"
_CAP_IPC_LOCK = 1 << 14
_OWN_BYTES = 128 * MIB  # llamafit holds about half of this while it plans
_COMMIT_RESERVE_BYTES = GIB  # at the limit, every program's allocations fail


class Ram(NamedTuple):
    total_bytes: int
    usable_bytes: int
    # The machine's figures, ignoring any container limit. 0 if unknown.
    system_bytes: int = 0
    available_bytes: int = 0
    installed_bytes: int = 0  # includes RAM that the firmware hides from the OS
    commit_bytes: int | None = None  # the part of Windows' commit limit that a new process may use
    headroom_bytes: int = 0  # free too, but left to the OS and other programs
    unused_bytes: int | None = None  # on macOS, the part of the usable RAM that no program holds

    @property
    def visible_bytes(self) -> int:
        return self.system_bytes or self.total_bytes


def ram_headroom_bytes(total_bytes: int) -> int:
    """The RAM to leave free for the OS and other programs."""
    return min(max(total_bytes // 10, GIB), 8 * GIB)


def mac_ram(total_bytes: int, wired_bytes: int, unused_bytes: int) -> Ram:
    """Return the RAM of a Mac, which compresses or swaps whatever is not wired to make room."""
    usable_bytes = total_bytes - max(wired_bytes, ram_headroom_bytes(total_bytes))
    return Ram(total_bytes, max(usable_bytes, 0), unused_bytes=unused_bytes)


def desktop_mac_ram(total_bytes: int) -> Ram:
    """Return the RAM of a Mac with a browser and an editor open.

    Published readings have about 3 GiB wired, and 6 GiB or more in use on a Mac of 16."""
    wired_bytes = min(total_bytes // 6, 3 * GIB)
    in_use_bytes = min(total_bytes * 3 // 8, 8 * GIB)
    return mac_ram(total_bytes, wired_bytes, total_bytes - in_use_bytes)


def detect_ram(root: Path = Path("/"), platform: str = sys.platform) -> Ram:
    memory = psutil.virtual_memory()
    available = memory.available
    if platform == "darwin":
        return mac_ram(memory.total, getattr(memory, "wired", 0), macos.unused_bytes() or available)
    installed = commit = None
    if platform == "win32":
        installed, commit = windows.installed_ram_bytes(), windows.available_commit_bytes()
        commit = commit and max(commit - _COMMIT_RESERVE_BYTES, 0)
    total = memory.total
    free = min(available + _shrinkable_arc_bytes(root), total)
    usable = free - ram_headroom_bytes(total)
    for limit, used in _cgroup_limits(root):
        if limit < memory.total:  # a container runs little else, so it needs a smaller reserve
            total, free = min(total, limit), min(free, limit - used)
            usable = min(usable, limit - used - _container_reserve_bytes(limit))
    usable = max(usable, 0)
    headroom = max(free - usable, 0)
    return Ram(total, usable, memory.total, available, installed or 0, commit, headroom)


def _container_reserve_bytes(limit_bytes: int) -> int:
    return min(max(limit_bytes // 50, 32 * MIB), GIB)


def container_limit_bytes(usable_bytes: int) -> int:
    """Return a cgroup's limit under which a plan may use this much."""
    limit_bytes = usable_bytes + _OWN_BYTES
    return limit_bytes + _container_reserve_bytes(
        limit_bytes + _container_reserve_bytes(limit_bytes)
    )


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The memory limit and the unreclaimable usage of each cgroup that contains this process."""
    for folder, version in cgroup_folders(root, "memory"):
        if version == 1:
            usage, prefix, limits = "memory.usage_in_bytes", "total_", ["memory.limit_in_bytes"]
        else:  # a process is throttled heavily above memory.high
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


def _shrinkable_arc_bytes(root: Path) -> int:
    """The reclaimable part of ZFS's cache. Linux counts it as used, but it can shrink to c_min."""
    rows = (line.split() for line in read_attribute(root / _ARC_STATISTICS).splitlines())
    sizes = {row[0]: int(row[2]) for row in rows if len(row) == 3 and row[2].isdecimal()}
    return max(sizes.get("size", 0) - sizes.get("c_min", 0), 0)


def lockable_bytes(root: Path = Path("/")) -> int | None:
    """The maximum that --mlock can lock (`ulimit -l`), or None if there is no limit."""
    if sys.platform == "win32":
        return None
    import resource

    status = read_attribute(root / "proc/self/status")
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", status, re.MULTILINE)
    if capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK:
        return None
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit_bytes == resource.RLIM_INFINITY else limit_bytes


def private_bytes(process: psutil.Process) -> int:
    """The RAM that a process and its children use, excluding pages backed by files."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += _private_bytes(each)
    return total


def _private_bytes(process: psutil.Process) -> int:
    if sys.platform == "win32":
        # `resident` includes mapped files and `committed` includes GPU memory: both are too high.
        resident, committed = process.memory_info()[:2]
        return windows.private_working_set_bytes(process.pid) or min(resident, committed)
    if sys.platform == "darwin":
        return macos.footprint_bytes(process.pid) or 0
    try:
        lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
    except OSError:
        return int(process.memory_info().rss)  # no /proc; this includes mapped files
    wanted = (b"RssAnon:", b"RssShmem:")  # pinned buffers are shared memory
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(wanted))
