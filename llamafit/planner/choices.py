"""The values that each setting may take, given the user's pins, the model and the build."""

from dataclasses import replace

from llamafit.core.cache_types import is_quantized
from llamafit.core.machine import HOST
from llamafit.core.turn import Turn
from llamafit.core.units import round_up
from llamafit.memory.configuration import CELL_PADDING, CacheSettings
from llamafit.memory.vulkan import most_cells_without_flash
from llamafit.planner.inputs import Candidate, PlanInputs, projector_place

USEFUL_CONTEXT = 8192
_USEFUL_SLOT_CONTEXT = 4096  # the least that the server's own --fit leaves a slot
CONTEXT_STEP = 1024
ALL_DRAFT_LAYERS = 999  # the word `all` is too new for some builds
WORTH_IT = 1.1  # how much faster a plan must be to justify giving something up
NOTICEABLE = 1.001  # a smaller ratio of two times is rounding
_SMALLER_UBATCHES = (256, 128)
_TINY_UBATCHES = (64, 32)  # still faster than attention on the CPU
_LARGER_UBATCHES = (1024, 2048, 4096, 8192)
_LARGEST_CONTEXT = 1 << 30
# ggml-cuda/fattn.cu. For another head size `-fa auto` turns flash attention off.
_CUDA_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 192, 256, 320, 512, 576)


def pinned_context(inputs: PlanInputs) -> int | None:
    asked = inputs.request.cache
    if asked.context is None and inputs.users and inputs.users.context:
        return inputs.users.conversations * round_up(inputs.users.context, CELL_PADDING)
    if asked.context is None and asked.slot_context:
        return asked.slot_context * (asked.slots or inputs.build.default_slots)
    return inputs.model.trained_context if asked.context == 0 else asked.context


def largest_context(inputs: PlanInputs) -> int:
    """The trained context, for each slot that has a cache of its own."""
    streams = 1 if shares_cache(inputs) else slot_counts(inputs)[0]
    each = inputs.model.trained_context
    if ubatch_follows_context(inputs) and inputs.model.traits.cache:
        # Every token of such a micro-batch may have logits, which would take the whole card.
        each = min(each, inputs.request.cache.least_context or USEFUL_CONTEXT)
    return min(each * streams, inputs.longest_context or _LARGEST_CONTEXT)


def useful_context(inputs: PlanInputs) -> int:
    """An automatic context goes below this only to fit at all."""
    each = USEFUL_CONTEXT
    if inputs.turn != Turn():  # the user's own turn is to be held whole
        each = max(each, round_up(inputs.turn.tokens, CONTEXT_STEP))
    wanted = each
    if inputs.users:
        wanted = each * inputs.users.conversations
    elif not shares_cache(inputs):
        wanted = max(each, _USEFUL_SLOT_CONTEXT * slot_counts(inputs)[0])
    return min(inputs.request.cache.least_context or wanted, largest_context(inputs))


def shares_cache(inputs: PlanInputs) -> bool:
    asked, build = inputs.request.cache, inputs.build
    if inputs.users:
        return inputs.users.conversations == 1 and build.one_slot_needs_kvu
    if asked.slots is None:
        return build.has("--kv-unified") and asked.shared is not False
    return bool(asked.shared) or (asked.slots == 1 and build.one_slot_needs_kvu)


def uses_flash(inputs: PlanInputs) -> bool:
    asked, model = inputs.request.cache, inputs.model
    if not model.traits.flash:
        return False
    if asked.flash is not None:
        return asked.flash
    if is_quantized(asked.type_v or "f16"):
        return True  # the server cannot start without it
    if not inputs.correction.flash or inputs.build.flash_is_switch:
        return False
    on_cuda = any(device.traits.has_cuda_kernels for device in inputs.machine.devices)
    return not on_cuda or all(block.head_k in _CUDA_HEAD_SIZES for block in model.attention)


def can_quantize(inputs: PlanInputs) -> bool:
    whole_blocks = all(b.head_k % 32 == b.head_v % 32 == 0 for b in inputs.model.attention)
    is_tensor_split = inputs.request.placement.split_mode == "tensor"
    if is_tensor_split and not inputs.build.tensor_split_takes_quantized_cache:
        return False
    return inputs.model.has_kv and whole_blocks and uses_flash(inputs)


def can_quantize_draft(inputs: PlanInputs) -> bool:
    """With a block or two, as in an MTP file, attention's f16 copy would take back the gain."""
    asked, draft = inputs.request.draft, inputs.draft
    if not draft or asked.type_k or asked.type_v or "draft-mtp" in asked.kinds:
        return False
    has_many_blocks = len([block for block in draft.blocks if block.kv_heads]) > 2
    as_main = replace(inputs, model=draft)
    return (
        has_many_blocks
        and inputs.build.has("-ctkd")
        and uses_flash(inputs)
        and can_quantize(as_main)
    )


def cache_types(inputs: PlanInputs, may_quantize: bool) -> list[tuple[str, str, str]]:
    """For K, V and the draft, the best first. The draft's goes first: it changes no answer."""
    best, *others = _main_cache_types(inputs, may_quantize)
    if not can_quantize_draft(inputs):
        return [(*pair, "f16") for pair in (best, *others)]
    return [(*best, "f16"), *((*pair, "q8_0") for pair in (best, *others))]


def _main_cache_types(inputs: PlanInputs, may_quantize: bool) -> list[tuple[str, str]]:
    type_k, type_v = inputs.request.cache.type_k, inputs.request.cache.type_v
    # One that is given leads the other, since most builds need a matching pair.
    if type_v:
        return [(type_k or type_v, type_v)]
    if type_k:
        v_can_follow = uses_flash(inputs) or not is_quantized(type_k)
        return [(type_k, type_k if v_can_follow else "f16")]
    pairs = [("f16", "f16")]
    if may_quantize and can_quantize(inputs):
        pairs.append(("q8_0", "q8_0"))
    return pairs


def slot_counts(inputs: PlanInputs) -> list[int]:
    """The most first."""
    model, asked, most = inputs.model, inputs.request.cache, inputs.build.default_slots
    if inputs.users:
        return [inputs.users.conversations]
    if asked.slots or asked.slot_context:
        return [asked.slots or most]
    if not shares_cache(inputs):
        return [1]  # more would each get only a part of the context
    has_state = model.window or model.largest_state_bytes or inputs.correction.state_bytes
    return list(range(most, 0, -1)) if has_state or inputs.draft else [most]


def projector_on_host(inputs: PlanInputs) -> list[bool]:
    asked = inputs.request.projector
    if not inputs.projector:
        return [False]
    if asked.offload is False or projector_place(inputs) == HOST:
        return [True]
    if asked.offload or asked.device or inputs.request.placement.gpu_only:
        return [False]
    return [False, True]


def usual_ubatch(inputs: PlanInputs) -> int:
    """What the server would take with no -ub."""
    return min(inputs.build.default_ubatch, inputs.request.batch.size or inputs.build.default_batch)


def _pooling(inputs: PlanInputs) -> str:
    return inputs.request.outputs.pooling or inputs.model.pooling


def needs_whole_input(inputs: PlanInputs) -> bool:
    """Whether an input has to fit in one micro-batch, as an encoder's must (can_split)."""
    if not inputs.model.traits.cache:
        return True
    if not inputs.request.outputs.embeddings or _pooling(inputs) == "last":
        return False
    return not (_pooling(inputs) == "rank" and inputs.build.splits_rerank_input)


def ubatch_follows_context(inputs: PlanInputs) -> bool:
    """Not for a chat model that is only allowed to embed as well: that keeps its long context."""
    is_embedder = inputs.request.outputs.pooling or inputs.model.pools
    if inputs.request.batch.ubatch or not needs_whole_input(inputs):
        return False
    return bool(is_embedder) or not inputs.model.traits.cache


def announced_context(inputs: PlanInputs, context: int) -> int:
    """The longest input that the server says it takes."""
    streams = 1 if shares_cache(inputs) else slot_counts(inputs)[0]
    cache = CacheSettings(context, slots=streams, shared=False)
    cache = cache._replace(slot_context=inputs.request.cache.slot_context)
    if inputs.request.cache.stretches_positions:
        return cache.slot_tokens
    return min(cache.slot_tokens, inputs.model.trained_context)


def first_ubatch(inputs: PlanInputs, context: int) -> int:
    """The user's -ub, or else the one that the search starts from."""
    asked = inputs.request.batch
    ubatch = asked.ubatch or usual_ubatch(inputs)
    if ubatch_follows_context(inputs):
        ubatch = max(ubatch, announced_context(inputs, context))
    elif not asked.ubatch:
        ubatch = _within_vulkan_limit(inputs, context, ubatch)
    ubatch = min(ubatch, asked.size or ubatch)  # without the user's -b, ours follows -ub
    return min(ubatch, context) if inputs.model.traits.cache else ubatch


def _within_vulkan_limit(inputs: PlanInputs, context: int, ubatch: int) -> int:
    """Without flash attention, a long context needs a smaller micro-batch to stay on the GPU."""
    on_vulkan = any(device.traits.has_vulkan_shaders for device in inputs.machine.devices)
    if not on_vulkan or uses_flash(inputs) or not inputs.model.traits.cache:
        return ubatch
    streams = 1 if shares_cache(inputs) else slot_counts(inputs)[0]
    cells = CacheSettings(context, slots=streams, shared=False).cells
    sizes = (size for size in (ubatch, *_SMALLER_UBATCHES, *_TINY_UBATCHES) if size <= ubatch)
    fitting = (size for size in sizes if cells <= most_cells_without_flash(inputs.model, size))
    return next(fitting, ubatch)


def with_input_ubatch(inputs: PlanInputs, candidate: Candidate) -> Candidate:
    """For a candidate whose context has changed: a micro-batch that depends on it follows."""
    if needs_whole_input(inputs) or inputs.request.batch.ubatch:
        return candidate._replace(ubatch=first_ubatch(inputs, candidate.context))
    return candidate


def smaller_ubatches(inputs: PlanInputs) -> list[int]:
    """The largest first."""
    if ubatch_follows_context(inputs) and (context := pinned_context(inputs)):
        # Where inputs as long as the user's context have no room, shorter ones are still served.
        sizes = (*reversed(_LARGER_UBATCHES), usual_ubatch(inputs))
        return [ubatch for ubatch in sizes if ubatch < first_ubatch(inputs, context)]
    # An image, too, has to fit in one micro-batch.
    if inputs.request.batch.ubatch or needs_whole_input(inputs) or inputs.projector:
        return []
    return [ubatch for ubatch in _SMALLER_UBATCHES if ubatch < usual_ubatch(inputs)]


def larger_ubatches(inputs: PlanInputs, candidate: Candidate, turn: Turn) -> list[int]:
    """Up to the first that holds the whole prompt."""
    asked = inputs.request.batch
    embeds = inputs.request.outputs.embeddings or needs_whole_input(inputs)
    if asked.ubatch or embeds or candidate.ubatch < usual_ubatch(inputs):
        return []
    most = min(asked.size or candidate.context, candidate.context)
    return [u for u in _LARGER_UBATCHES if candidate.ubatch < u <= most and u // 2 < turn.prompt]
