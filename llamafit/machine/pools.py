"""A machine as the planner sees it."""

from dataclasses import dataclass, replace

from llamafit.units import MIB

HOST = "host"

# What a backend takes after it reported its free memory: kernels, graphs and its own scratch.
_DRIVER_MIB = {"CUDA": 340, "ROCm": 500, "Vulkan": 400, "SYCL": 500, "Metal": 64, "RPC": 400}
_UNIFIED_DRIVER_MIB = {"CUDA": 700, "ROCm": 960, "Vulkan": 760}
BACKENDS = tuple(_DRIVER_MIB)
CUDA_CONTEXT_BYTES = 300 * MIB  # gone before --list-devices reports, but not when NVML does
MARGIN_BYTES = 128 * MIB
WIDE_MARGIN_BYTES = 512 * MIB


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    total_bytes: int
    free_bytes: int
    backend: str = "CUDA"
    margin_bytes: int = MARGIN_BYTES
    unified: bool = False  # draws on the host's pool; free_bytes is its ceiling there
    bandwidth_gbps: float | None = None
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    vmm: bool = True  # without virtual memory management, scratch that is outgrown is kept
    uuid: str | None = None  # NVML's
    context_bytes: int = 0  # what a process takes by opening the device
    limited: bool = False  # free_bytes is the user's limit, which has to cover that context too
    detected_bytes: int | None = None  # what that limit replaced
    promised_bytes: int = 0  # already taken off free_bytes for other llamafit servers

    @property
    def driver_bytes(self) -> int:
        mib = _UNIFIED_DRIVER_MIB.get(self.backend) if self.unified else None
        return (mib or _DRIVER_MIB.get(self.backend, 500)) * MIB + self.context_bytes * self.limited

    @property
    def pool(self) -> str:
        return HOST if self.unified else self.name

    @property
    def identity(self) -> str:
        """Stays the same from one process to the next, as far as we can tell cards apart."""
        return self.uuid or f"{self.name} {self.description}"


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
    promised_bytes: int = 0
    pretend: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def unified(self) -> bool:
        return any(device.unified for device in self.devices)

    @property
    def all_devices(self) -> tuple[Device, ...]:
        return self.devices + self.others

    def with_margin(self, least_bytes: int) -> "Machine":
        """No margin below this, except where it would be much of a small pool."""
        devices = tuple(
            replace(d, margin_bytes=max(d.margin_bytes, min(least_bytes, d.total_bytes // 4)))
            for d in self.devices
        )
        return replace(self, devices=devices, margin_bytes=min(least_bytes, self.ram_bytes // 20))
