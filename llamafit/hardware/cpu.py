"""Counts the CPU cores that a server started from this process can use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from llamafit.hardware.linux import cgroup_folders, read_attribute


class Cpu(NamedTuple):
    cores: int  # physical cores, within the affinity mask and the CPU quota
    server_threads: int  # llama-server's default, which ignores both the mask and the quota
    logical_cpus: int  # in the affinity mask
    numa_nodes: int = 1  # the NUMA nodes that those CPUs are on
    performance_cores: int | None = None  # among `cores`, on Intel's hybrid chips


def read_cpu(root: Path = Path("/")) -> Cpu:
    allowed = allowed_cpus()
    physical = psutil.cpu_count(logical=False) or len(allowed)
    cores = min(_cores_among(allowed, root) or len(allowed), physical, *_quotas(root))
    nodes = root.glob("sys/devices/system/node/node*/cpulist")
    numa_nodes = len([node for node in nodes if _cpu_list(node) & allowed])
    performance = _cpu_list(root / "sys/devices/cpu_core/cpus")
    return Cpu(
        cores,
        server_threads=_hybrid_server_threads(performance) or physical,
        logical_cpus=len(allowed),
        numa_nodes=max(numa_nodes, 1),
        performance_cores=min(_cores_among(performance & allowed, root), cores) or None,
    )


def _hybrid_server_threads(performance_cpus: set[int]) -> int:
    """The server counts every second performance CPU, even without SMT (cpu_count_math_cpus)."""
    counted: set[int] = set()
    for cpu in sorted(performance_cpus):
        if cpu - 1 not in counted:
            counted.add(cpu)
    return len(counted)


def allowed_cpus() -> set[int]:
    with contextlib.suppress(AttributeError, psutil.Error, OSError):  # macOS has no mask
        if allowed := psutil.Process().cpu_affinity():
            return set(allowed)
    return set(range(os.cpu_count() or 1))


def _cores_among(cpus: set[int], root: Path) -> int:
    """The number of physical cores among these logical CPUs, or 0 if unknown."""
    folder = root / "sys/devices/system/cpu"
    siblings = {read_attribute(folder / f"cpu{n}/topology/thread_siblings_list") for n in cpus}
    return 0 if "" in siblings else len(siblings)


def _cpu_list(path: Path) -> set[int]:
    """Reads a list of CPUs in Linux's format, such as 0-3,8."""
    cpus: set[int] = set()
    for part in read_attribute(path).split(","):
        first, _, last = part.partition("-")
        if first.isdecimal():
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _quotas(root: Path) -> Iterator[int]:
    """Each cgroup's CPU quota, rounded down because one throttled thread stalls all the others."""
    for folder, version in cgroup_folders(root, "cpu"):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        quota, _, period = " ".join(read_attribute(folder / name) for name in files).partition(" ")
        if quota.isdecimal() and period.isdecimal() and int(period):  # "max" or -1 means no quota
            yield max(int(quota) // int(period), 1)
