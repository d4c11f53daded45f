"""The PCIe links of the graphics cards that Linux shows in sysfs."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from llamafit.core.hardware_options import Link
from llamafit.machine.sysfs import read_attribute

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
# An Arc card sits behind a bridge of its own, and both report this whatever the slot is.
_PLACEHOLDER = Link(1, 1)


class PcieSlot(NamedTuple):
    vendor: str
    memory_bytes: int | None  # only AMD's driver tells
    link: Link


def read_pcie_slots(root: Path = Path("/")) -> list[PcieSlot]:
    """In PCI order."""
    folders = {path.resolve() for path in root.glob("sys/class/drm/renderD*/device")}
    slots = []
    for folder in sorted(folders, key=lambda folder: folder.name):
        vendor = _VENDORS.get(read_attribute(folder / "vendor"))
        if vendor and (link := _narrowest_link(folder, vendor)):
            memory = read_attribute(folder / "mem_info_vram_total")
            slots.append(PcieSlot(vendor, int(memory) if memory.isdecimal() else None, link))
    return slots


def _narrowest_link(folder: Path, vendor: str) -> Link | None:
    """A card's own figure may be of a bridge on the card, so every hop to the CPU is read."""
    links = [link for hop in (folder, *folder.parents) if (link := _link(hop))]
    if vendor == "intel":
        links = [link for link in links if link != _PLACEHOLDER]
    if not links:
        return None
    return Link(min(link.generation for link in links), min(link.lanes for link in links))


def _link(folder: Path) -> Link | None:
    """The top speed, since an idle link slows down, and the lanes that are really connected."""
    with contextlib.suppress(ValueError, KeyError):
        generation = _GENERATIONS[
            float(read_attribute(folder / "max_link_speed").partition(" ")[0])
        ]
        lanes = int(read_attribute(folder / "current_link_width"))
        if 1 <= lanes <= 32:  # a sleeping card gives 0, 63 or 255
            return Link(generation, lanes)
    return None
