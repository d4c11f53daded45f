"""Weights that a device expands to floats before it multiplies by them, in its scratch pool.

It does so where it has no kernel for the weight's own type. That depends on the card, on the
cards that the build was compiled for, and on how many tokens are multiplied at once
(ggml_cuda_should_use_mmq).
"""

from llamafit.hardware.machine import Device
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.memory.configuration import Configuration
from llamafit.model.header import Tensor

_MOST_VECTOR_ROWS = 8  # up to here, every type has a kernel on every card
_NO_INTEGER_KERNEL = ("IQ1_M", "TQ1_0", "TQ2_0")
# Compute capabilities
_USUAL = (8, 0)  # every build has kernels from here on, and a card that we do not know is this new
_INTEGER_TENSOR_CORES = (7, 5)
_F16_TENSOR_CORES = (7, 0)
_INTEGER_DOT_PRODUCT = (6, 1)
_P100 = (6, 0)  # the only older card with fast f16
_MOST_DOT_PRODUCT_ROWS = 63  # beyond this, f16 tensor cores are preferred
# ROCm's targets. Any other is taken to convert every weight in a large batch.
_AMD_WITHOUT_DOT_PRODUCT = ("gfx900", "gfx902", "gfx904", "gfx909", "gfx90c")
_AMD_THAT_NEVER_CONVERTS = ("gfx906", "gfx10", "gfx12")
_AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_RDNA3_CONVERTS = ("Q2_K", "Q6_K", "IQ2_XS", "IQ2_S")


def conversion_bytes(build: Capabilities, device: Device, weight: Tensor, rows: int) -> int:
    """The converted weight, with its input and its result. 0 if it is used as it is."""
    if rows <= _MOST_VECTOR_ROWS or not _is_converted(build, device, weight.type, rows):
        return 0
    inputs, results = weight.shape[:2]
    if weight.type == "BF16" or not _has_fast_f16(device):
        return 4 * inputs * results  # the activations are f32 already
    return 2 * (inputs * results + rows * (inputs + results))


def sliced_conversion_bytes(config: Configuration, weight: Tensor, rows: int) -> int:
    """With -sm row, for all cards together. A slice always becomes f32."""
    if is_quantized(weight.type):  # all cards use the kernel that the least able of them has
        devices = config.machine.devices if rows > _MOST_VECTOR_ROWS else ()
        is_converted = any(_is_converted(config.build, d, weight.type, rows) for d in devices)
    else:
        is_converted = weight.type != "F32"
    return 4 * weight.shape[0] * weight.shape[1] if is_converted else 0


def _has_fast_f16(device: Device) -> bool:
    capability = device.capability or _USUAL
    return capability >= _F16_TENSOR_CORES or capability == _P100


def _has_fast_bf16(device: Device) -> bool:
    if device.target:
        return device.target.startswith(_AMD_WITH_BF16)
    return (device.capability or _USUAL) >= _USUAL


def _is_converted(build: Capabilities, device: Device, type_name: str, rows: int) -> bool:
    capability = device.capability or _USUAL
    if not is_quantized(type_name):
        slow_f16 = type_name == "F16" and not _has_fast_f16(device)
        return slow_f16 or (type_name == "BF16" and not _has_fast_bf16(device))
    if type_name in _NO_INTEGER_KERNEL or build.forces_cublas:
        return True
    if device.target in _AMD_WITHOUT_DOT_PRODUCT:
        return True
    if device.target and device.target.startswith(_AMD_THAT_NEVER_CONVERTS):
        return False
    if device.target and device.target.startswith("gfx11") and type_name not in _RDNA3_CONVERTS:
        return False
    if not device.traits.has_integer_kernels:
        return rows > device.traits.most_unconverted_rows
    compiled = build.cuda_architectures or (_USUAL,)
    kernels = max((each for each in compiled if each <= capability), default=(0, 0))
    if kernels >= _INTEGER_TENSOR_CORES:
        return False
    prefers_f16 = capability >= _F16_TENSOR_CORES and rows > _MOST_DOT_PRODUCT_ROWS
    return kernels < _INTEGER_DOT_PRODUCT or prefers_f16
