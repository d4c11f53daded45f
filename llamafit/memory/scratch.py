"""The pool that llama.cpp grows as it runs and never logs (ggml_cuda_pool_vmm).

Vulkan and SYCL keep scratch of a like size. Metal's is in its compute buffer.
"""

from functools import lru_cache
from typing import NamedTuple

from llamafit.core.cache_types import is_quantized
from llamafit.core.machine import Device
from llamafit.core.units import MIB, round_up
from llamafit.memory.compute import attended_cells, f16_cache_copy_bytes
from llamafit.memory.configuration import CELL_PADDING, Configuration
from llamafit.memory.placement import DeviceRole
from llamafit.model.shape import Model

# Fitted on simulated cards: the kernels' partial results, which do not grow with the input.
_MATRIX_FIXUP_BYTES = 8 * MIB
_ATTENTION_FIXUP_BYTES = 18 * MIB

_INTEGER_KERNELS_FROM = (8, 0)  # the compute capability; the lab's builds have none below it
_FAST_F16_FROM = (7, 0)


class _WidestMatrices(NamedTuple):
    """The widest weights, by the way in which CUDA multiplies them."""

    quantized_input: int  # padded, and times the experts used
    float_widths: int  # input plus output
    largest_elements: int


def device_bytes(config: Configuration, device: Device, role: DeviceRole) -> int:
    if not device.traits.has_scratch_pool:
        return 0
    needs = [*_matrix_needs(config, device), _attention_bytes(config, device)]
    output = config.layout.output
    if role.computes_logits and output and output.type in ("F16", "BF16"):
        rows = config.ubatch if config.outputs.embeddings else config.sampled_tokens
        needs.append(2 * rows * (config.model.width + config.model.vocabulary))
    return max(needs) if device.vmm else sum(needs)


def blas_bytes(config: Configuration) -> int:
    """The BLAS backend expands each weight to f32 before it multiplies a long prompt by it."""
    return 4 * _widest_matrices(config.model).largest_elements if config.machine.blas else 0


def _matrix_needs(config: Configuration, device: Device) -> list[int]:
    model, tokens, matrices = config.model, config.ubatch, _widest_matrices(config.model)
    needs = [
        9 * tokens * matrices.quantized_input // 8 + _MATRIX_FIXUP_BYTES,  # as q8_1: 36 bytes to 32
        2 * tokens * matrices.float_widths,
    ]
    capability = device.capability or _INTEGER_KERNELS_FROM
    if not device.traits.has_integer_kernels or capability < _INTEGER_KERNELS_FROM:
        # With no integer kernel for the card, a whole weight is expanded to f16, or to f32.
        elements = matrices.largest_elements + tokens * (model.width + model.ffn_width)
        needs.append(elements * (4 if capability < _FAST_F16_FROM else 2))
    return needs


def _attention_bytes(config: Configuration, device: Device) -> int:
    """This part grows as the context fills."""
    cells, growing = attended_cells(config), 0
    if not config.cache.flash:
        growing = 2 * config.model.most_heads * config.ubatch * cells
    elif device.traits.expands_quantized_cache and not config.build.reserves_f16_cache_copy:
        growing = f16_cache_copy_bytes(config)
    if not device.vmm and not config.build.drops_outgrown_scratch:
        growing = growing * _outgrown_cells(cells) // max(cells, 1)
    return growing + _ATTENTION_FIXUP_BYTES


def _outgrown_cells(cells: int) -> int:
    """ggml_cuda_pool_leg takes a buffer 5% larger than it needs, and keeps the outgrown ones."""
    size = total = 0
    while size < cells:
        size = round_up(size + 1, CELL_PADDING) * 21 // 20
        total += size
    return total


@lru_cache(maxsize=4)
def _widest_matrices(model: Model) -> _WidestMatrices:
    quantized = floats = elements = 0
    for name, shape, type_name, _ in model.tensors:
        if len(shape) < 2 or not (name.startswith("blk.") and name.endswith(".weight")):
            continue
        elements = max(elements, shape[0] * shape[1])
        if "exps" in name:
            uses, float_copies = model.experts_used, 3  # experts are gathered into f32 copies first
        else:
            uses, float_copies = (shape[2] if len(shape) > 2 else 1), 1
        if is_quantized(type_name):
            quantized = max(quantized, round_up(shape[0], 512) * uses)
        elif type_name != "F32":
            floats = max(floats, (shape[0] + shape[1]) * float_copies * uses)
    return _WidestMatrices(quantized, floats, elements)
