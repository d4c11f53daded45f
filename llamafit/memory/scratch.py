"""The pool that llama.cpp grows as it runs and never logs (ggml_cuda_pool_vmm).

CUDA and ROCm have it, and SYCL keeps one of a like size. Vulkan's is in `vulkan.py`, and Metal's is
in its compute buffer.
"""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from llamafit.hardware.machine import Device
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.memory import vulkan
from llamafit.memory.compute import attended_cells, f16_cache_copy_bytes
from llamafit.memory.configuration import CELL_PADDING, Configuration
from llamafit.memory.conversion import conversion_bytes, sliced_conversion_bytes
from llamafit.memory.outputs import logit_rows
from llamafit.memory.placement import DeviceRole
from llamafit.model.header import Tensor
from llamafit.model.shape import Block, Model
from llamafit.units import MIB, round_up

# Fitted on simulated cards: the kernels' partial results, which do not grow with the input.
_MATRIX_FIXUP_BYTES = 8 * MIB
_ATTENTION_FIXUP_BYTES = 18 * MIB
_WIDE_ATTENTION_FIXUP_BYTES = 36 * MIB  # for heads such as MLA's and Gemma 4's
_WIDE_HEAD = 512
_LAYER_MATRICES = ("blk.", "per_layer_model_proj.")
_NEXTN_VOCABULARY = (".nextn.embed_tokens.weight", ".nextn.shared_head_head.weight")
# Without virtual memory management (ggml_cuda_pool_leg), a buffer is 5% larger than it needs to be,
# and is kept when it is outgrown.
_LOOK_AHEAD = 1.05
# Where flash attention uses its tile kernel (ggml_cuda_get_best_fattn_kernel).
_AMD_WITHOUT_MATRIX_CORES = re.compile(r"gfx(8..|90[0-79c]|10..)")
_RDNA_WITH_MATRIX_CORES = ("gfx11", "gfx12")
_WIDEST_RDNA_HEAD = 256
_TENSOR_CORES_FROM = (7, 0)
# Fitted: that kernel holds up to this many partial copies of attention's result.
_PARTIAL_RESULTS, _WIDE_PARTIAL_RESULTS = 4, 2
# Fitted: on cards after the first, the real compute buffer exceeds the probe's by up to this many.
_UNPROBED_ACTIVATIONS = 2
# From this compute capability on, cuBLAS gets 32 MiB of workspace. The driver's figure covers 4.
_LARGE_WORKSPACE_FROM = (9, 0)
_LARGE_WORKSPACE_BYTES = 28 * MIB
# Fitted to -sm row: a card holds another's input as f32 and as q8_1, and its slice of the result.
_ROW_SPLIT_BYTES_PER_VALUE = 6
# Assumed for -sm tensor: what a library such as NCCL keeps on each card. Simulated cards have none.
_COLLECTIVE_BYTES = 256 * MIB


class _WidestMatrices(NamedTuple):
    """The widest weights, by the way in which CUDA multiplies them."""

    quantized_input: int  # padded, and times the experts used
    float_widths: int  # input plus output
    widths: int  # of any plain matrix
    distinct: tuple[Tensor, ...]  # one of each type and size


def device_bytes(config: Configuration, device: Device, role: DeviceRole) -> int:
    if not device.traits.has_scratch_pool:
        return 0
    if device.traits.has_vulkan_shaders:
        size = vulkan.scratch_bytes(config, device)
    else:
        size = _pool_bytes(config, device, role)
    size += _exchange_bytes(config)
    if not role.main_gpu:
        size += _UNPROBED_ACTIVATIONS * 4 * config.ubatch * config.model.width
    return size


def _pool_bytes(config: Configuration, device: Device, role: DeviceRole) -> int:
    matrices = _matrix_needs(config.model, config.build, device, config.ubatch)
    needs = [*matrices, _attention_bytes(config, device)]
    if role.computes_logits and not slices_rows(config):
        needs.append(_output_bytes(config, device))
    size = max(needs) if device.vmm else int(sum(needs) * _LOOK_AHEAD)
    if device.capability and device.capability >= _LARGE_WORKSPACE_FROM:
        size += _LARGE_WORKSPACE_BYTES
    return size


def slices_rows(config: Configuration) -> bool:
    return config.split_mode == "row" and len(config.machine.devices) > 1


def sliced_bytes(config: Configuration) -> int:
    """The weights that -sm row converts, of which each card takes its share.

    Every card's layers have a pool of their own on each card, and one of those has the output.
    """
    if not slices_rows(config):
        return 0
    matrices, output = _widest_matrices(config.model).distinct, config.layout.output
    block_bytes = max(
        (sliced_conversion_bytes(config, t, config.ubatch) for t in matrices), default=0
    )
    output_bytes = 0
    if output and len(output.shape) > 1:
        output_bytes = sliced_conversion_bytes(config, output, logit_rows(config))
    return (len(config.machine.devices) - 1) * block_bytes + max(block_bytes, output_bytes)


def blas_bytes(config: Configuration) -> int:
    """The BLAS backend expands each weight to f32 before it multiplies a long prompt by it."""
    if not config.machine.blas:
        return 0
    matrices = _widest_matrices(config.model).distinct
    return 4 * max((tensor.shape[0] * tensor.shape[1] for tensor in matrices), default=0)


@lru_cache(maxsize=256)
def _matrix_needs(
    model: Model, build: Capabilities, device: Device, tokens: int
) -> tuple[int, ...]:
    matrices = _widest_matrices(model)
    converted = {conversion_bytes(build, device, t, tokens) for t in matrices.distinct}
    return (
        9 * tokens * matrices.quantized_input // 8 + _MATRIX_FIXUP_BYTES,  # as q8_1: 36 bytes to 32
        2 * tokens * matrices.float_widths,
        *converted,
    )


def _output_bytes(config: Configuration, device: Device) -> int:
    """The output weight is the largest by far, but is mostly multiplied by a few tokens."""
    output, rows = config.layout.output, logit_rows(config)
    if not output or len(output.shape) < 2:
        return 0
    size = 2 * rows * sum(output.shape) if output.type in ("F16", "BF16") else 0
    return max(size, conversion_bytes(config.build, device, output, rows))


def _exchange_bytes(config: Configuration) -> int:
    """What the cards hand each other when they share every layer."""
    model, cards = config.model, len(config.machine.devices)
    if slices_rows(config):
        blocks = _ROW_SPLIT_BYTES_PER_VALUE * config.ubatch * _widest_matrices(model).widths
        return (cards - 2) * blocks + max(blocks, 4 * logit_rows(config) * model.vocabulary)
    if config.split_mode == "tensor" and cards > 1:
        # Partial sums are added in rounds of pairs, each with a buffer of its own.
        sums = math.ceil(math.log2(cards)) * 4 * config.ubatch * model.width
        return sums + _COLLECTIVE_BYTES
    return 0


def _attention_bytes(config: Configuration, device: Device) -> int:
    """This part grows as the context fills."""
    cells, growing = attended_cells(config), 0
    if not config.cache.flash:
        growing = 2 * config.model.most_heads * config.ubatch * cells
    elif not config.build.reserves_f16_cache_copy:
        growing = f16_cache_copy_bytes(config)
    if not device.vmm and not _may_drop_outgrown(config, device):
        growing = growing * _outgrown_cells(cells) // max(cells, 1)
    is_wide = any(block.head_k >= _WIDE_HEAD for block in config.model.attention)
    fixup_bytes = _WIDE_ATTENTION_FIXUP_BYTES if is_wide else _ATTENTION_FIXUP_BYTES
    return growing + fixup_bytes + _partial_result_bytes(config, device)


def _partial_result_bytes(config: Configuration, device: Device) -> int:
    sizes = [0]
    for block in config.model.attention if config.cache.flash else ():
        if _uses_tile_kernel(device, block):
            copies = _WIDE_PARTIAL_RESULTS if block.head_k >= _WIDE_HEAD else _PARTIAL_RESULTS
            sizes.append(copies * 4 * config.ubatch * block.heads * block.head_v)
    return max(sizes)


def _uses_tile_kernel(device: Device, block: Block) -> bool:
    if device.target is None:
        return device.capability is not None and device.capability < _TENSOR_CORES_FROM
    if device.target.startswith(_RDNA_WITH_MATRIX_CORES):
        shares_kv_heads = 0 < block.kv_heads < block.heads
        return block.head_k > _WIDEST_RDNA_HEAD or not shares_kv_heads
    return bool(_AMD_WITHOUT_MATRIX_CORES.fullmatch(device.target))


def _may_drop_outgrown(config: Configuration, device: Device) -> bool:
    """Newer builds free outgrown buffers, but only once the card is full and an allocation fails.

    That is relied on only for a context that the user gave, on a card that the server may fill.
    Windows' drivers fail no allocation, but spill to RAM.
    """
    may_fill_card = not (device.limited or device.integrated or device.reserved_bytes)
    drops = config.build.drops_outgrown_scratch and not config.machine.is_windows
    return drops and may_fill_card and config.context_is_given


def _outgrown_cells(cells: int) -> int:
    """The sum of what all buffers were needed for, as the context filled by the smallest steps."""
    size = total = 0
    while size < cells:
        needed = round_up(size + 1, CELL_PADDING)
        size, total = int(needed * _LOOK_AHEAD), total + needed
    return total


@lru_cache(maxsize=128)
def _widest_matrices(model: Model) -> _WidestMatrices:
    quantized = floats = widths = 0
    distinct: dict[tuple[str, int], Tensor] = {}
    for tensor in model.tensors:
        name, shape, type_name, _ = tensor
        if len(shape) < 2 or not (name.startswith(_LAYER_MATRICES) and name.endswith(".weight")):
            continue
        if name.endswith(_NEXTN_VOCABULARY):  # never multiplied by a whole micro-batch
            continue
        distinct[type_name, shape[0] * shape[1]] = tensor
        if len(shape) == 2:
            widths = max(widths, sum(shape))
        if "exps" in name:
            uses, float_copies = model.experts_used, 3  # experts are gathered into f32 copies first
        else:
            uses, float_copies = (shape[2] if len(shape) > 2 else 1), 1
        if is_quantized(type_name):
            quantized = max(quantized, round_up(shape[0], 512) * uses)
        elif type_name != "F32":
            floats = max(floats, (shape[0] + shape[1]) * float_copies * uses)
    return _WidestMatrices(quantized, floats, widths, tuple(distinct.values()))
