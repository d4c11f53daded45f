"""Finds the Linux control groups that limit this process."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal


def cgroup_folders(root: Path, controller: Literal["memory", "cpu"]) -> Iterator[tuple[Path, int]]:
    """The folder and the version of each cgroup above this process, the nearest first."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            mount, version = f"sys/fs/cgroup/{controller}", 1
        elif not controllers:
            mount, version = "sys/fs/cgroup", 2
        else:
            continue
        group = Path(path.lstrip("/"))
        for above in (group, *group.parents):
            yield root / mount / above, version
