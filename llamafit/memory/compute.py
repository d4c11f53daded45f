"""The buffers that a forward pass works in.

llama.cpp reserves the peak of its graph (llama_context::sched_reserve). That is the largest of
three phases: attention, the FFN and the logits. Where its allocator leaves holes is beyond a
formula, so these err upwards and the dry run settles the rest.
"""

from functools import lru_cache
from typing import NamedTuple

from llamafit.machine.pools import Device
from llamafit.memory.caches import Caches, full_cells, window_cells
from llamafit.memory.setup import Role, Settings, Setup
from llamafit.model.shape import Model
from llamafit.model.types import is_quantized
from llamafit.units import MIB, round_up

_JSON_NUMBER_BYTES = 48  # a float, its copies as JSON values, and its text


class Phases(NamedTuple):
    hidden: int  # one f32 activation of the model's width
    mask: int  # in elements
    attention: int
    ffn: int
    state: int  # the work of a recurrent block
    logits: int


def outputs(setup: Setup, settings: Settings) -> int:
    """The tokens of a micro-batch that logits are reserved for."""
    if setup.dialect.late and not setup.request.embeddings:
        return min(settings.ubatch, settings.slots * (1 + setup.draft_tokens))
    return settings.ubatch


def _attended_cells(setup: Setup, settings: Settings) -> int:
    if not setup.model.attention:
        return 0
    return full_cells(setup, settings) if setup.model.traits.cache else settings.ubatch


def _phases(setup: Setup, settings: Settings) -> Phases:
    model, row = setup.model, 4 * settings.ubatch
    cells = _attended_cells(setup, settings)
    heads = max((block.heads for block in model.attention), default=0)
    attention = row * max((b.heads * (b.head_k + b.head_v) for b in model.attention), default=0)
    if model.latent:  # the query exists in its parts and joined
        attention += attention // 4
    if not settings.flash:
        attention += row * heads * cells
    if not model.traits.cache:  # K and V are activations too, with their f16 copies
        attention += 3 * row * model.width
    expert = max(3 * model.expert_width, model.expert_width + model.width)
    ffn = row * max(3 * model.ffn_width, model.experts_used * expert)
    state = 4 * row * model.state_width + 2 * settings.slots * model.largest_state_bytes
    return Phases(
        hidden=row * model.width,
        mask=settings.ubatch * (cells + window_cells(setup, settings)),
        attention=attention,
        ffn=max(ffn, state),
        state=state,
        logits=4 * model.vocabulary * outputs(setup, settings) if setup.layout.output else 0,
    )


def _f16_copy_bytes(setup: Setup, settings: Settings) -> int:
    """CUDA's flash attention expands one block's K and V to f16."""
    if not settings.flash or settings.type_k == settings.type_v == "f16":
        return 0
    cells = {False: full_cells(setup, settings), True: window_cells(setup, settings)}
    sizes = (
        cells[b.sliding] * b.kv_heads * (b.head_k + (0 if setup.model.latent else b.head_v))
        for b in setup.model.attention
    )
    return 2 * settings.streams * max(sizes, default=0)


def _masks(setup: Setup, settings: Settings, mask: int) -> tuple[int, int]:
    """The bytes of the mask that attention reads, and of the f32 one that it is made from."""
    if not settings.flash:
        return 4 * mask, 0
    return 2 * mask, 0 if setup.dialect.late else 4 * mask


def _peak_bytes(phases: Phases, masks: tuple[int, int], copied: int, cache_copy: int) -> int:
    """Of the blocks. The f32 mask dies early and leaves a hole that smaller tensors reuse."""
    mask, hole = masks
    attention, ffn = hole + phases.attention + cache_copy, phases.ffn + copied
    if copied:  # the graph is cut into many parts, and the hole is not reused whole
        attention += min(phases.ffn * 3 // 4 + phases.state, hole * 3 // 4)
    if copied > hole:
        whole_block = phases.attention + cache_copy if cache_copy else 0
        ffn = copied + max(
            hole + cache_copy + phases.attention * bool(cache_copy), phases.ffn + whole_block
        )
        ffn += min(phases.ffn, hole) // 4 + 2 * phases.hidden
    return mask + 3 * phases.hidden + max(attention, ffn)


def _logits_peak_bytes(phases: Phases, masks: int, copied: int, share: float) -> int:
    """The last activation may sit just past the masks, so that the logits cannot use their room."""
    stranded = min(masks, int(share * phases.logits)) + max(
        phases.state * 2 // 3, phases.ffn * bool(copied)
    )
    return phases.logits + copied + phases.hidden + stranded


def device_bytes(
    setup: Setup, settings: Settings, caches: Caches, device: Device, role: Role
) -> int:
    phases = _phases(setup, settings)
    mask, f32_mask = _masks(setup, settings, phases.mask)
    f32_mask *= role.lead
    if setup.dialect.late and device.backend in ("CUDA", "ROCm"):
        phases = phases._replace(attention=phases.attention + _f16_copy_bytes(setup, settings))
    cache_copy = caches.largest_kv_bytes * role.copies_cache
    if setup.model.latent:
        cache_copy *= 2  # once as K and once as V
    elif not settings.flash:
        cache_copy += cache_copy // 2  # V is made contiguous as well
    peak = _peak_bytes(phases, (mask, f32_mask), role.copied_bytes, cache_copy)
    if (role.output or role.copies_output) and (output := setup.layout.output):
        copied = output.size_bytes * role.copies_output
        share = 1 if device.backend == "Vulkan" else 0.4
        peak = max(peak, _logits_peak_bytes(phases, mask + f32_mask, copied, share))
    if role.pipelined:  # each input is kept four times
        peak += 3 * (f32_mask or mask) + 10 * phases.hidden + max(phases.state, phases.ffn // 2)
    return peak


def host_bytes(setup: Setup, settings: Settings, role: Role, runs_layers: bool) -> int:
    """`runs_layers`: the CPU does its part of a long prompt itself."""
    phases = _phases(setup, settings)
    mask, f32_mask = _masks(setup, settings, phases.mask)
    peak = (f32_mask or mask) * (4 if role.pipelined else 1) + 2 * phases.hidden
    if runs_layers:
        peak = max(peak, _peak_bytes(phases, (mask, f32_mask), 0, 0))
        if role.output:
            peak = max(peak, _logits_peak_bytes(phases, mask + f32_mask, 0, 0.5))
    elif role.copies_cache:  # recurrent state is worked on where it lives
        peak += phases.state
    return peak


def output_bytes(setup: Setup, settings: Settings) -> int:
    """On the host. Mirrors llama_context::output_reserve."""
    model, request = setup.model, setup.request
    if request.embeddings:
        pooled = request.pooling != "none" if request.pooling else model.pools
        replies = 0 if pooled else settings.slots * model.width * _JSON_NUMBER_BYTES
        return (4 * (model.vocabulary + model.width) + replies) * settings.ubatch
    rows = settings.slots * (1 + setup.draft_tokens)
    return 4 * model.vocabulary * rows * (4 if request.backend_sampling else 1)


def sampling_bytes(setup: Setup, settings: Settings) -> int:
    """Backend sampling pads a copy of the logits, in a graph that is reserved after the dry run."""
    rows = outputs(setup, settings) + settings.slots
    return 4 * setup.model.vocabulary * rows * setup.request.backend_sampling


class _Matrices(NamedTuple):
    """The widest weights, by the way in which CUDA multiplies them."""

    quantized_input: int  # padded, and times the experts used
    float_widths: int  # input plus output
    largest_elements: int


@lru_cache(maxsize=4)
def _matrices(model: Model) -> _Matrices:
    quantized = floats = elements = 0
    for name, shape, type_name, _ in model.tensors:
        if len(shape) > 1 and name.startswith("blk.") and name.endswith(".weight"):
            uses = model.experts_used if "exps" in name else shape[2] if len(shape) > 2 else 1
            elements = max(elements, shape[0] * shape[1])
            if is_quantized(type_name):
                quantized = max(quantized, round_up(shape[0], 512) * uses)
            elif type_name != "F32":  # experts are gathered into f32 copies first
                floats = max(floats, (shape[0] + shape[1]) * (3 * uses if "exps" in name else uses))
    return _Matrices(quantized, floats, elements)


def scratch_bytes(setup: Setup, settings: Settings, device: Device, role: Role) -> int:
    """The pool that llama.cpp grows as it runs and never logs (ggml_cuda_pool_vmm).

    Vulkan and SYCL keep scratch of a like size. Metal's is in its compute buffer.
    """
    if device.backend == "Metal":
        return 0
    model, tokens, matrices = setup.model, settings.ubatch, _matrices(setup.model)
    needs = [
        9 * tokens * matrices.quantized_input // 8 + 8 * MIB,
        2 * tokens * matrices.float_widths,
    ]
    capability = device.capability or (8, 0)
    if device.backend != "CUDA" or capability < (8, 0):
        # With no integer kernel for the card, a whole weight is expanded to f16, or to f32.
        elements = matrices.largest_elements + tokens * (model.width + model.ffn_width)
        needs.append(elements * (4 if capability < (7, 0) else 2))
    cells, growing = _attended_cells(setup, settings), 0
    if not settings.flash:
        growing = 2 * max((block.heads for block in model.attention), default=0) * tokens * cells
    elif not setup.dialect.late and device.backend != "Vulkan":
        growing = _f16_copy_bytes(setup, settings)
    if not device.vmm and not setup.dialect.late:
        growing = growing * _outgrown_cells(cells) // max(cells, 1)
    needs.append(growing + 18 * MIB)
    output = setup.layout.output
    if (role.output or role.copies_output) and output and output.type in ("F16", "BF16"):
        rows = tokens if setup.request.embeddings else settings.slots * (1 + setup.draft_tokens)
        needs.append(2 * rows * (model.width + model.vocabulary))
    return max(needs) if device.vmm else sum(needs)


def _outgrown_cells(cells: int) -> int:
    """ggml_cuda_pool_leg takes a buffer 5% larger than it needs, and keeps each that is outgrown.

    Late builds drop those when an allocation fails.
    """
    size = total = 0
    while size < cells:
        size = round_up(size + 1, 256) * 21 // 20
        total += size
    return total


def blas_bytes(setup: Setup) -> int:
    """The BLAS backend expands each weight to f32 before it multiplies a long prompt by it."""
    return 4 * _matrices(setup.model).largest_elements if setup.machine.blas else 0
