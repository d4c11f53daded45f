"""The values that each setting may take, given the user's pins, the model and the build."""

from llamafit.core.cache_types import is_quantized
from llamafit.core.machine import HOST
from llamafit.planner.inputs import PlanInputs, projector_place

USEFUL_CONTEXT = 8192
CONTEXT_STEP = 1024
ALL_DRAFT_LAYERS = 999  # the word `all` is too new for some builds
NOTICEABLE = 1.001  # a smaller ratio of two times is rounding
_LARGEST_CONTEXT = 1 << 30
# ggml-cuda/fattn.cu. For another head size `-fa auto` turns flash attention off.
_CUDA_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 192, 256, 320, 512, 576)


def pinned_context(inputs: PlanInputs) -> int | None:
    asked = inputs.request.cache
    if asked.context is None and asked.slot_context:
        return asked.slot_context * (asked.slots or inputs.build.default_slots)
    return inputs.model.trained_context if asked.context == 0 else asked.context


def largest_context(inputs: PlanInputs) -> int:
    """The trained context, for each slot that has a cache of its own."""
    streams = 1 if shares_cache(inputs) else inputs.request.cache.slots or 1
    return min(inputs.model.trained_context * streams, _LARGEST_CONTEXT)


def useful_context(inputs: PlanInputs) -> int:
    return min(inputs.request.cache.least_context or USEFUL_CONTEXT, largest_context(inputs))


def shares_cache(inputs: PlanInputs) -> bool:
    asked, build = inputs.request.cache, inputs.build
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
    return inputs.model.has_kv and whole_blocks and uses_flash(inputs)


def cache_types(inputs: PlanInputs, may_quantize: bool) -> list[tuple[str, str]]:
    """Pairs for K and V, the best first."""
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


def batch_size(inputs: PlanInputs) -> int:
    return inputs.request.batch.size or inputs.build.default_batch


def usual_ubatch(inputs: PlanInputs) -> int:
    """What the server would take with no -ub."""
    return min(inputs.build.default_ubatch, batch_size(inputs))
