"""What Linux reports in /sys and /proc: cgroups, AMD and Intel GPUs, and PCIe links."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from llamafit.hardware import chips
from llamafit.hardware_options import Link
from llamafit.units import KIB, MIB

_INTEL_IGPU_ADDRESS = "0000:00:02."
_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
# An Arc card has its own PCIe bridge, and both report this link regardless of the slot.
_ARC_PLACEHOLDER_LINK = Link(1, 1)
_DRM_CLIENT = re.compile(r"^drm-client-id:\s*(\d+)", re.M)
# amdgpu calls the card's memory vram, xe vram0, and i915 local0.
_DRM_VRAM = re.compile(r"^drm-(?:memory|resident)-(?:vram0?|local0):\s*(\d+) ?(\w*)", re.M)


def read_attribute(path: Path) -> str:
    """The text of a file in /sys or /proc, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_number(path: Path) -> int:
    text = read_attribute(path)
    return int(text) if text.isdecimal() else 0


def read_boot_id() -> str | None:
    """Return the random id that Linux gives each boot, or None on another system."""
    return read_attribute(Path("/proc/sys/kernel/random/boot_id")) or None


def cgroup_folders(root: Path, controller: Literal["memory", "cpu"]) -> Iterator[tuple[Path, int]]:
    """The folder and version of each cgroup that contains this process, nearest first."""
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


@dataclass(frozen=True)
class DrmGpu:
    """An AMD or Intel GPU in /sys/class/drm."""

    vendor: str
    pci_id: str
    integrated: bool | None
    # amdgpu only. On an integrated GPU its "VRAM" is the carve-out, and GTT is RAM it may borrow.
    vram_bytes: int = 0
    vram_used_bytes: int = 0
    gtt_bytes: int = 0
    address: str = ""  # on the PCI bus


def read_gpus(root: Path = Path("/")) -> list[DrmGpu]:
    """The AMD and Intel GPUs.

    Empty on other systems, under WSL, and in a container without /sys.
    """
    gpus = []
    with contextlib.suppress(OSError):
        for card in sorted((root / "sys/class/drm").iterdir()):
            # card0-DP-1 is a connector of card0, and renderD128 the same GPU again.
            if re.fullmatch(r"card\d+", card.name) and (gpu := _read_gpu(card / "device")):
                gpus.append(gpu)
    return gpus


def _read_gpu(folder: Path) -> DrmGpu | None:
    vendor, pci_id = (
        read_attribute(folder / name).removeprefix("0x") for name in ("vendor", "device")
    )
    address = folder.resolve().name
    if vendor == chips.INTEL:
        integrated = chips.by_pci_id(vendor, pci_id)
        if integrated is None:  # ids come first, since a VM may put a card at this address
            integrated = address.startswith(_INTEL_IGPU_ADDRESS)
        return DrmGpu(vendor, pci_id, integrated, address=address)
    if vendor == chips.AMD:
        return DrmGpu(
            vendor,
            pci_id,
            _is_apu(folder, pci_id),
            vram_bytes=_read_number(folder / "mem_info_vram_total"),
            vram_used_bytes=_read_number(folder / "mem_info_vram_used"),
            gtt_bytes=_read_number(folder / "mem_info_gtt_total"),
            address=address,
        )
    return None


def _is_apu(folder: Path, pci_id: str) -> bool | None:
    """Whether this AMD GPU is an APU. Only APUs have a northbridge voltage sensor in amdgpu."""
    labels = [read_attribute(label) for label in folder.glob("hwmon/hwmon*/in[01]_label")]
    if "vddnb" in labels:
        return True
    if "vddgfx" in labels:
        return False
    return chips.by_pci_id(chips.AMD, pci_id)


def find_drm_gpu(description: str, total_bytes: int, gpus: list[DrmGpu]) -> DrmGpu | None:
    """Finds the GPU that the server lists with this description and size.

    The server lists no PCI address, so it is matched by vendor, and then by id or size.
    """
    if not gpus:
        return None
    vendor, pci_id = chips.vendor_of(description), chips.pci_id_in(description)
    candidates = [gpu for gpu in gpus if gpu.vendor == vendor and pci_id in (None, gpu.pci_id)]
    if candidates and all(gpu.vram_bytes for gpu in candidates):
        return min(candidates, key=lambda gpu: _size_mismatch(gpu, total_bytes))
    kinds = {gpu.integrated for gpu in candidates}
    return candidates[0] if len(kinds) == 1 else None


def _size_mismatch(gpu: DrmGpu, total_bytes: int) -> int:
    sizes = [gpu.vram_bytes]
    if gpu.integrated:  # ROCm lists either the carve-out or the GTT; Vulkan lists their sum
        sizes += [gpu.gtt_bytes, gpu.vram_bytes + gpu.gtt_bytes]
    return min(abs(size - total_bytes) for size in sizes)


def largest_bar_bytes(address: str, root: Path = Path("/")) -> int | None:
    """The most of a card's memory that the CPU can map: 256 MiB without resizable BAR."""
    lines = read_attribute(root / "sys/bus/pci/devices" / address / "resource").splitlines()
    ranges = (line.split()[:2] for line in lines)
    return max((int(end, 16) - int(start, 16) + 1 for start, end in ranges), default=None)


def vram_bytes_by_pid(
    address: str, root: Path = Path("/"), pids: Collection[int] = ()
) -> dict[int, int]:
    """What these processes, or all, hold of the GPU at this PCI address.

    Only root sees other users'."""
    clients: dict[str, tuple[int, int]] = {}  # several descriptors may stand for one client
    for process in [root / f"proc/{pid}" for pid in pids] or root.glob("proc/[0-9]*"):
        for text in _gpu_descriptors(process):
            client, vram = _DRM_CLIENT.search(text), _DRM_VRAM.search(text)
            if client and vram and re.search(rf"^drm-pdev:\s*{re.escape(address)}$", text, re.M):
                size_bytes = int(vram[1]) * {"KiB": KIB, "MiB": MIB}.get(vram[2], 1)
                clients.setdefault(client[1], (int(process.name), size_bytes))
    sizes: Counter[int] = Counter()
    for pid, size_bytes in clients.values():
        sizes[pid] += size_bytes
    return dict(sizes)


def _gpu_descriptors(process: Path) -> Iterator[str]:
    """The fdinfo of each GPU that the process has open."""
    with contextlib.suppress(OSError):  # it has ended, or is another user's
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                if link.readlink().is_relative_to("/dev/dri"):
                    yield read_attribute(process / "fdinfo" / link.name)


class PcieSlot(NamedTuple):
    vendor: str
    memory_bytes: int | None  # only AMD's driver reports it
    link: Link


def read_pcie_slots(root: Path = Path("/")) -> list[PcieSlot]:
    """The PCIe slots that hold a GPU, in PCI order."""
    folders = {path.resolve() for path in root.glob("sys/class/drm/renderD*/device")}
    slots = []
    for folder in sorted(folders, key=lambda folder: folder.name):
        vendor = _VENDORS.get(read_attribute(folder / "vendor"))
        if vendor and (link := _narrowest_link(folder, vendor)):
            memory = read_attribute(folder / "mem_info_vram_total")
            slots.append(PcieSlot(vendor, int(memory) if memory.isdecimal() else None, link))
    return slots


def _narrowest_link(folder: Path, vendor: str) -> Link | None:
    """The slowest link on the path to the CPU.

    A card may report only its on-board bridge's link.
    """
    links = [link for hop in (folder, *folder.parents) if (link := _read_link(hop))]
    if vendor == "intel":
        links = [link for link in links if link != _ARC_PLACEHOLDER_LINK]
    if not links:
        return None
    return Link(min(link.generation for link in links), min(link.lanes for link in links))


def _read_link(folder: Path) -> Link | None:
    """The maximum speed, since an idle link slows down, and the lanes that are connected."""
    with contextlib.suppress(ValueError, KeyError):
        speed = read_attribute(folder / "max_link_speed").partition(" ")[0]
        generation = _GENERATIONS[float(speed)]
        lanes = int(read_attribute(folder / "current_link_width"))
        if 1 <= lanes <= 32:  # a sleeping card gives 0, 63 or 255
            return Link(generation, lanes)
    return None
