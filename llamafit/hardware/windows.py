"""What Windows reports of memory and GPUs beyond psutil. A call that fails gives no figure."""

import contextlib
import ctypes
import os
import re
import shutil
import sys
from collections.abc import Collection, Sequence
from ctypes import c_int64, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

from llamafit.units import GIB, KIB, MIB

_API_ERRORS = (KeyError, AttributeError, OSError)
_MEMORY_KEY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
_QUERY_LIMITED_INFORMATION = 0x1000
_SHARED_USAGE = r"\GPU Process Memory(*)\Shared Usage"
_DEDICATED_USAGE = r"\GPU Process Memory(*)\Dedicated Usage"
_DISPLAY_KEY = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_MOST_ADAPTERS = 8
_PDH_FMT_LARGE = 0x400


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX"""

    _fields_ = [
        ("length", c_uint32),
        ("load", c_uint32),
        ("total_ram", c_uint64),
        ("available_ram", c_uint64),
        ("commit_limit", c_uint64),
        ("available_commit", c_uint64),
        ("virtual", c_uint64 * 3),
    ]


class _ProcessMemory(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS_EX2"""

    _fields_ = [
        ("length", c_uint32),
        ("page_faults", c_uint32),
        ("older_counters", c_size_t * 9),
        ("private_working_set", c_size_t),
        ("shared_commit", c_uint64),
    ]


class _CounterItem(ctypes.Structure):
    """PDH_FMT_COUNTERVALUE_ITEM_W"""

    _fields_ = [("instance", c_wchar_p), ("status", c_uint32), ("value", c_int64)]


def _library(name: str) -> Any:
    return vars(ctypes)["WinDLL"](name)


def installed_ram_bytes() -> int | None:
    """The size of the RAM modules in the firmware's tables, including any carve-out."""
    kibibytes = c_uint64()
    with contextlib.suppress(*_API_ERRORS):
        if _library("kernel32").GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes)):
            return kibibytes.value * KIB
    return None


def available_commit_bytes() -> int | None:
    """What programs can still allocate from RAM and the page files, at their maximum size."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    with contextlib.suppress(*_API_ERRORS):
        if _library("kernel32").GlobalMemoryStatusEx(ctypes.byref(status)):
            present = status.commit_limit - status.total_ram
            largest = sum(
                _max_page_file_bytes(file, status.total_ram, present) for file in _page_files()
            )
            return int(status.available_commit + max(largest - present, 0))
    return None


def _page_files() -> Sequence[str]:
    if sys.platform != "win32":
        return []
    import winreg

    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_KEY) as key:
        lines = winreg.QueryValueEx(key, "PagingFiles")[0]
    return [line for line in ([lines] if isinstance(lines, str) else lines) if line.strip()]


def _max_page_file_bytes(page_file: str, ram_bytes: int, present_bytes: int) -> int:
    """The size that a page file can grow to.

    `page_file` is `PATH MIN_MIB MAX_MIB`. With zeros or no sizes, Windows manages the size.
    """
    path, *sizes_mib = page_file.split()
    disk = shutil.disk_usage(os.sep if path.startswith("?") else path[:3])
    max_bytes = int(sizes_mib[-1]) * MIB if sizes_mib and sizes_mib[-1].isdecimal() else 0
    max_bytes = max_bytes or min(max(3 * ram_bytes, 4 * GIB), disk.total // 8)
    return min(max_bytes, present_bytes + disk.free)


def private_working_set_bytes(pid: int) -> int | None:
    """The process's RAM without mapped files. Needs a Windows update from late 2023 or later."""
    counters = _ProcessMemory(length=ctypes.sizeof(_ProcessMemory))
    with contextlib.suppress(*_API_ERRORS):
        kernel = _library("kernel32")
        kernel.OpenProcess.restype = c_void_p
        process = c_void_p(kernel.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid))
        kernel.K32GetProcessMemoryInfo(process, ctypes.byref(counters), counters.length)
        kernel.CloseHandle(process)
    return counters.private_working_set or None


def shared_gpu_bytes(pids: Collection[int]) -> int | None:
    """The "shared GPU memory" of these processes, as Task Manager calls it: RAM that a GPU uses."""
    prefixes = tuple(f"pid_{pid}_" for pid in pids)
    with contextlib.suppress(*_API_ERRORS):
        sizes = [size for name, size in _counter_values(_SHARED_USAGE) if name.startswith(prefixes)]
        return sum(sizes) if sizes else None
    return None


def dedicated_gpu_bytes() -> dict[int, int]:
    """The "dedicated GPU memory" of each process, on the GPU of which most is in use."""
    by_gpu: dict[str, dict[int, int]] = {}
    with contextlib.suppress(*_API_ERRORS):
        for name, size in _counter_values(_DEDICATED_USAGE):
            if match := re.fullmatch(r"pid_(\d+)_(.+)", name):
                by_gpu.setdefault(match[2], {})[int(match[1])] = size
    return max(by_gpu.values(), key=lambda sizes: sum(sizes.values()), default={})


def gpu_names() -> list[str]:
    """The display adapters that have a driver, as Device Manager lists them."""
    names: list[str] = []
    if sys.platform == "win32":
        import winreg

        for index in range(_MOST_ADAPTERS):
            path = rf"{_DISPLAY_KEY}\{index:04}"
            with (
                contextlib.suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key,
            ):
                names.append(str(winreg.QueryValueEx(key, "DriverDesc")[0]))
    return names


def _counter_values(path: str) -> list[tuple[str, int]]:
    """Each instance of a performance counter, with its value."""
    pdh, query, counter = _library("pdh"), c_void_p(), c_void_p()
    if pdh.PdhOpenQueryW(None, None, ctypes.byref(query)):
        return []
    try:
        if pdh.PdhAddEnglishCounterW(query, path, None, ctypes.byref(counter)):
            return []
        pdh.PdhCollectQueryData(query)
        size, count = c_uint32(), c_uint32()
        arguments = counter, _PDH_FMT_LARGE, ctypes.byref(size), ctypes.byref(count)
        pdh.PdhGetFormattedCounterArrayW(*arguments, None)  # only asks for the size
        buffer = ctypes.create_string_buffer(size.value)
        if not size.value or pdh.PdhGetFormattedCounterArrayW(*arguments, buffer):
            return []
        items = (_CounterItem * count.value).from_buffer(buffer)
        return [(item.instance, item.value) for item in items]
    finally:
        pdh.PdhCloseQuery(query)
