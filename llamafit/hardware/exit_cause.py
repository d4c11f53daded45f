"""Infers why a server exited, from the boot time and Linux's counts of out-of-memory kills."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from llamafit.hardware.linux import cgroup_folders
from llamafit.llamacpp.log_file import LoggedEnd
from llamafit.units import StoredNumber

_CLOCK_DRIFT_S = 300  # the reported boot time shifts when the clock is set
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.oom_control"),
    2: ("memory.max", "memory.events"),
}


@dataclass(frozen=True)
class KillCounts:
    """Linux's counts of out-of-memory kills at a time when a server was alive."""

    machine: StoredNumber | None = None
    cgroup: StoredNumber | None = None  # in the nearest cgroup that has a limit
    cgroup_file: str | None = None  # the file that has that count
    cgroup_limit_bytes: StoredNumber | None = None


class ExitCause(NamedTuple):
    """The likely cause. It is not certain: the kernel counts its kills but does not name them."""

    cause: Literal["restart", "cgroup", "machine", "other", "unknown"] | LoggedEnd
    limit_bytes: StoredNumber | None = None  # the memory limit of the server's cgroup


def read_kill_counts(root: Path = Path("/")) -> KillCounts:
    machine = _read_oom_kills(root / "proc/vmstat")
    for limit_bytes, file in _limited_cgroups(root):
        return KillCounts(machine, _read_oom_kills(file), str(file), limit_bytes)
    return KillCounts(machine)


def recount_kills(before: KillCounts) -> KillCounts:
    """Return the present counts of the machine and of the same cgroup, which may not be ours."""
    cgroup = _read_oom_kills(Path(before.cgroup_file)) if before.cgroup_file else None
    return replace(before, machine=read_kill_counts().machine, cgroup=cgroup)


def guess_exit_cause(before: KillCounts, started_at: float, root: Path = Path("/")) -> ExitCause:
    if psutil.boot_time() > started_at + _CLOCK_DRIFT_S:
        return ExitCause("restart")
    if before.cgroup_file and _has_risen(before.cgroup, _read_oom_kills(Path(before.cgroup_file))):
        return ExitCause("cgroup", before.cgroup_limit_bytes)
    now = _read_oom_kills(root / "proc/vmstat")
    if _has_risen(before.machine, now):  # systemd removes a cgroup with its last process
        return ExitCause("machine", before.cgroup_limit_bytes)
    return ExitCause("other" if now is not None and now == before.machine else "unknown")


def _has_risen(before: int | None, now: int | None) -> bool:
    return before is not None and now is not None and now > before


def _read_oom_kills(path: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        for line in path.read_text().splitlines() if path.is_file() else ():
            name, _, count = line.partition(" ")
            if name == "oom_kill":
                return int(count)
    return None


def _limited_cgroups(root: Path) -> Iterator[tuple[int, Path]]:
    """The memory limit and the kill-count file of each limited cgroup, nearest first."""
    for folder, version in cgroup_folders(root, "memory"):
        limit, counts = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limit_bytes = int((folder / limit).read_text())
            if limit_bytes < psutil.virtual_memory().total:
                yield limit_bytes, folder / counts
