"""A machine as the planner sees it: its devices, its RAM, and the figures that are assumed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llamafit.advice import Advice
from llamafit.errors import InputError
from llamafit.llamacpp.backends import DEFAULT_BACKEND, HOST, Backend, traits_of
from llamafit.units import MIB

CORE_TFLOPS = 0.09  # what one core of a desktop CPU reaches on a prompt, with quantized weights

MARGIN_BYTES = 128 * MIB
WIDE_MARGIN_BYTES = 512 * MIB
# On top of a driver's measured overhead: another model makes it load other kernels.
_DRIVER_MARGIN_BYTES = 96 * MIB


@dataclass(frozen=True)
class Assumptions:
    # What a backend takes after it reported its free memory: kernels, graphs and its own scratch.
    # The figures are the upper ends of those in public logs (docs/figures.md).
    driver_mib: Mapping[str, int] = field(
        default_factory=lambda: {"CUDA": 340, "ROCm": 500, "Vulkan": 400, "Metal": 64, "RPC": 400}
    )
    integrated_driver_mib: Mapping[str, int] = field(
        default_factory=lambda: {"CUDA": 700, "ROCm": 960, "Vulkan": 760}
    )
    other_driver_mib: int = 500
    cuda_context_bytes: int = 300 * MIB  # taken before --list-devices reports, but not before NVML
    process_bytes: int = 200 * MIB  # llama-server itself

    ram_gbps: float = 76.8  # the peak of two channels of DDR5-4800. Only the firmware knows better
    cpu_tflops: float = 8 * CORE_TFLOPS
    disk_gbps: float = 2.0
    card_gbps: float = 400.0  # of a card that we do not know
    integrated_gbps: float = 200.0


def place_name(place: str) -> str:
    """As a screen has it."""
    return "RAM" if place == HOST else place


class Measurement(NamedTuple):
    """A figure that `tune` or `check` found. `core/measurements.py` has their names."""

    place: str
    figure: str
    value: float
    measured_at: float  # seconds since 1970


class HardwarePart(NamedTuple):
    """What must stay the same for the measurements of a place to hold."""

    place: str
    description: str
    link: str = ""


@dataclass(frozen=True)
class Evidence:
    source: str  # given, measured, reported, catalogue or assumed
    detail: str  # a phrase for a person


@dataclass(frozen=True)
class CarveOut:
    """RAM that the firmware has set aside for an iGPU. The iGPU fills it before it borrows more."""

    total_bytes: int
    free_bytes: int
    evidence: Evidence


@dataclass(frozen=True)
class OtherServer:
    """A running server that llamafit started."""

    pid: int
    summary: str
    claimed_bytes: Mapping[str, int]  # by place: what it holds or may still take


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    total_bytes: int
    free_bytes: int
    backend: str = DEFAULT_BACKEND
    margin_bytes: int = MARGIN_BYTES
    integrated: bool = False  # draws on the host's pool; free_bytes is its ceiling there
    bandwidth_gbps: float | None = None  # the peak of its memory
    tflops: float | None = None  # the peak of its shaders, in FP32
    architecture: str = ""  # as the catalogue names it, such as ada or rdna3
    link_gbps: float | None = None  # what its link to RAM really carries
    speed_source: str = "catalogue"  # of those figures, where the bandwidth is known
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    target: str | None = None  # ROCm's, such as gfx1100
    coopmat2: bool | None = None  # Vulkan logged NVIDIA's own matrix extension; None: no log
    gtt_bytes: int | None = None  # the RAM that amdgpu lets it use
    vmm: bool = True  # without virtual memory management, scratch that is outgrown is kept
    uuid: str | None = None  # NVML's
    context_bytes: int = 0  # what a process takes by opening the device
    limited: bool = False  # free_bytes is the user's limit, which has to cover that context too
    detected_bytes: int | None = None  # what that limit replaced
    reserved_bytes: int = 0  # already taken off free_bytes for other llamafit servers
    evidence: Evidence | None = None  # for `integrated`; a pretend device has none
    carve_out: CarveOut | None = None
    can_open: bool = True  # False: it is too full for one more process

    @property
    def kind_is_guessed(self) -> bool:
        return self.evidence is not None and self.evidence.source == "assumed"

    @property
    def traits(self) -> Backend:
        return traits_of(self.backend)

    @property
    def pool(self) -> str:
        return HOST if self.integrated else self.name

    @property
    def identity(self) -> str:
        """Stays the same from one process to the next, as far as we can tell cards apart."""
        return self.uuid or f"{self.name} {self.description}"

    def carved_bytes(self, size_bytes: int) -> int:
        """The part of so much of its memory that does not come out of RAM."""
        return min(size_bytes, self.carve_out.free_bytes) if self.carve_out else 0

    def reserve(self, size_bytes: int) -> "Device":
        """Less this much for other servers. A negative size gives it back."""
        carve_out = self.carve_out
        if carve_out:
            free_bytes = min(max(carve_out.free_bytes - size_bytes, 0), carve_out.total_bytes)
            carve_out = replace(carve_out, free_bytes=free_bytes)
        return replace(
            self,
            free_bytes=min(self.free_bytes - size_bytes, self.total_bytes),
            reserved_bytes=max(self.reserved_bytes + size_bytes, 0),
            carve_out=carve_out,
        )


def devices_named(devices: Sequence[Device], names: Sequence[str], flag: str) -> list[Device]:
    by_name = {device.name.lower(): device for device in devices}
    for name in names:
        if name.lower() not in by_name:
            choices = ", ".join([*(device.name for device in devices), "none"])
            raise InputError(f"{flag} names {name}, which is no device here. It takes {choices}.")
    return [by_name[name.lower()] for name in names]


@dataclass(frozen=True)
class Machine:
    devices: tuple[Device, ...]  # those that the server may use, in its order
    ram_bytes: int  # what this server may take
    ram_total_bytes: int
    ram_given: bool = False
    detected_ram_bytes: int | None = None  # what --ram replaced
    others: tuple[Device, ...] = ()  # get no layers, but may be named for a draft or a projector
    margin_bytes: int = 0  # kept free in RAM where no device is used
    margin_given: bool = False
    listed: tuple[str, ...] = ()  # every GPU that the server lists
    blas: bool = False
    arm: bool = False
    cores: int | None = None  # the physical ones that the server can use; None if pretend
    server_threads: int | None = None  # what the server starts with no -t
    numa_nodes: int = 1
    lockable_bytes: int | None = None  # the MEMLOCK limit, if there is one
    # What this server may take of Windows' commit limit: its VRAM and RAM, but no mapped file.
    commit_bytes: int | None = None
    reserved_bytes: int = 0
    pretend: bool = False
    assumptions: Assumptions = field(default_factory=Assumptions)
    warnings: tuple[Advice, ...] = ()
    system: str = "linux"  # or macos, windows, wsl
    other_servers: tuple[OtherServer, ...] = ()
    parts: tuple[HardwarePart, ...] = ()  # only a machine that was detected has them
    measurements: tuple[Measurement, ...] = ()

    @property
    def has_unified_memory(self) -> bool:
        return any(device.integrated for device in self.devices)

    @property
    def all_devices(self) -> tuple[Device, ...]:
        return self.devices + self.others

    @property
    def as_listed(self) -> list[Device]:
        order = {name: index for index, name in enumerate(self.listed)}
        return sorted(self.all_devices, key=lambda device: order.get(device.name, len(order)))

    @property
    def has_doubtful_devices(self) -> bool:
        """Whether the server, left to choose among several, might not take the plan's."""
        sources = {device.evidence.source for device in self.all_devices if device.evidence}
        return len(self.listed) > 1 and not sources <= {"reported", "catalogue"}

    @property
    def can_pin_ram(self) -> bool:
        """Windows limits pinned RAM, and pinning opens the first card even if that is not used."""
        first_is_full = any(not device.can_open for device in self.as_listed[:1])
        return not self.is_windows and not first_is_full

    @property
    def is_windows(self) -> bool:
        """WSL counts, since its GPUs are run by Windows' drivers."""
        return self.system in ("windows", "wsl")

    def without(self, stopped: Sequence[OtherServer]) -> "Machine":
        """As it would be once these servers had ended. No free figure is left below zero."""

        def claimed_bytes(place: str) -> int:
            return sum(other_server.claimed_bytes.get(place, 0) for other_server in stopped)

        def freed(device: Device) -> Device:
            if not device.limited:
                device = device.reserve(-claimed_bytes(device.name))
            return replace(device, free_bytes=max(device.free_bytes, 0))

        ram_bytes = self.ram_bytes
        if not self.ram_given:
            ram_bytes = max(min(ram_bytes + claimed_bytes(HOST), self.ram_total_bytes), 0)
        claims = sum(sum(other_server.claimed_bytes.values()) for other_server in stopped)
        return replace(
            self.add_commit(claims),
            devices=tuple(map(freed, self.devices)),
            others=tuple(map(freed, self.others)),
            ram_bytes=ram_bytes,
            reserved_bytes=max(self.reserved_bytes - claimed_bytes(HOST), 0),
            other_servers=tuple(n for n in self.other_servers if n not in stopped),
        )

    def add_commit(self, size_bytes: int) -> "Machine":
        if self.commit_bytes is None:
            return self
        return replace(self, commit_bytes=max(self.commit_bytes + size_bytes, 0))

    def measured(self, place: str, figure: str) -> float | None:
        for measurement in self.measurements:
            if (measurement.place, measurement.figure) == (place, figure):
                return measurement.value
        return None

    def driver_bytes(self, device: Device) -> int:
        """What the device's driver takes beside llama.cpp's buffers."""
        context_bytes = device.context_bytes if device.limited else 0
        if measured_bytes := self.measured(device.name, "driver_bytes"):
            return int(measured_bytes) + _DRIVER_MARGIN_BYTES + context_bytes
        assumed = self.assumptions
        mib = assumed.driver_mib.get(device.backend, assumed.other_driver_mib)
        if device.integrated:
            mib = assumed.integrated_driver_mib.get(device.backend, mib)
        return mib * MIB + context_bytes

    def widen_margins(self, least_bytes: int) -> "Machine":
        """No margin below this, except where it would be much of a small pool."""
        devices = tuple(
            replace(d, margin_bytes=max(d.margin_bytes, min(least_bytes, d.total_bytes // 4)))
            for d in self.devices
        )
        return replace(self, devices=devices, margin_bytes=min(least_bytes, self.ram_bytes // 20))
