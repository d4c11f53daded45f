"""Finds the programs that hold a card's memory, so that the user can be told which to close."""

import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import psutil

from llamafit.hardware import linux, windows
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import card_of, read_cards
from llamafit.units import MIB

# These draw the desktop, so nobody can close them.
_DESKTOP = re.compile(
    r"Xorg|Xwayland|gnome-shell|kwin.*|plasmashell|mutter.*|cinnamon|sway|Hyprland|cosmic-comp"
    r"|System|(?:dwm|csrss|explorer)\.exe",
    re.IGNORECASE,
)
_LEAST_BYTES = 64 * MIB


class Program(NamedTuple):
    name: str  # empty if it cannot be read, as for a process outside this container
    pids: tuple[int, ...]
    size_bytes: int


def programs_on(
    device: Device, devices: Sequence[Device], ignored_pids: Collection[int]
) -> list[Program] | None:
    """The programs that could be closed, the largest first. None if the system names none.

    `devices` are all of the machine's GPUs."""
    sizes = _bytes_by_pid(device, devices)
    if not sizes:
        return None
    by_name: dict[str, list[int]] = defaultdict(list)
    for pid in sorted(sizes.keys() - ignored_pids):
        by_name[_name_of(pid)].append(pid)  # a browser has several processes
    programs = [
        Program(name, tuple(pids), sum(sizes[pid] for pid in pids))
        for name, pids in by_name.items()
        if not _DESKTOP.fullmatch(name)
    ]
    large = (program for program in programs if program.size_bytes >= _LEAST_BYTES)
    return sorted(large, key=lambda program: -program.size_bytes)


def _bytes_by_pid(device: Device, devices: Sequence[Device]) -> dict[int, int]:
    if sys.platform == "win32":  # NVML has no sizes there, and Windows does not name the card
        is_only_card = [other for other in devices if not other.integrated] == [device]
        return windows.dedicated_gpu_bytes() if is_only_card else {}
    if device.uuid:
        card = card_of(device, read_cards())
        return dict(card.process_bytes) if card else {}
    address = pci_address_of(device)
    return linux.vram_bytes_by_pid(address) if address else {}


def pci_address_of(device: Device) -> str | None:
    """Return the address of an AMD or Intel GPU on Linux."""
    gpus = linux.read_gpus()
    gpu = linux.find_drm_gpu(device.description, device.total_bytes, gpus)
    if not gpu or sum(other.pci_id == gpu.pci_id for other in gpus) > 1:
        return None  # the server's list does not tell two such cards apart
    return gpu.address


def _name_of(pid: int) -> str:
    """Only the name: a command line may hold a key."""
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process(pid).name()
    return ""
