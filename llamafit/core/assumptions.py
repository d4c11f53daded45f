"""The figures that no file or report tells. A measured one replaces its field in the Machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llamafit.core.units import MIB

CORE_TFLOPS = 0.09  # what one core of a desktop CPU reaches on a prompt, with quantized weights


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
