"""Chooses the context, the cache type, the slots and the rest. The rules: docs/planning.md."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from llamafit.machine.pools import HOST
from llamafit.memory.projector import projector_device
from llamafit.memory.setup import Settings, Setup
from llamafit.model.types import is_quantized
from llamafit.planner.evaluate import evaluate, evaluate_anyway
from llamafit.planner.limits import Grade, grade
from llamafit.planner.plan import Plan

USEFUL_CONTEXT = 8192
CONTEXT_STEP = 1024
WORTH_IT = 1.1  # how much faster a plan must be to justify giving something up
DEFAULT_UBATCH = 512
# ggml-cuda/fattn.cu. For another head size `-fa auto` turns flash attention off.
_CUDA_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 192, 256, 320, 512, 576)


class _Relief(NamedTuple):
    """What is given up only to avoid a refusal."""

    any_cache: bool = False  # q8_0 even for a model that suffers from it
    short_context: bool = False
    paging: bool = False
    ubatch: int = DEFAULT_UBATCH


def solve(setup: Setup) -> Plan:
    """The best plan that fits, or else the one that comes nearest."""
    return solve_fitting(setup) or _nearest(setup)


def solve_fitting(setup: Setup) -> Plan | None:
    context = pinned_context(setup)
    for relief in _reliefs(setup):
        plan = _choose(setup, context, relief) if context else _choose_context(setup, relief)
        if plan:
            return plan
    return None


def _reliefs(setup: Setup) -> Iterator[_Relief]:
    request, model, machine = setup.request, setup.model, setup.machine
    relief = _Relief(any_cache=not model.traits.needs_f16)
    yield relief
    if not relief.any_cache:
        yield (relief := relief._replace(any_cache=True))
    if not pinned_context(setup) and not request.least_context:
        yield (relief := relief._replace(short_context=True))
    if model.experts and not machine.ram_given and not machine.unified:
        yield (relief := relief._replace(paging=True))
    # An embedding's input and an image have to fit in one micro-batch.
    if not (request.ubatch or request.embeddings or setup.projector) and model.traits.cache:
        yield relief._replace(ubatch=256)
        yield relief._replace(ubatch=128)


def pinned_context(setup: Setup) -> int | None:
    request = setup.request
    if request.context is None and request.slot_context:
        return request.slot_context * (request.slots or setup.dialect.default_slots)
    return setup.model.trained_context if request.context == 0 else request.context


def largest_context(setup: Setup) -> int:
    """The trained context, for each slot that has a cache of its own."""
    streams = 1 if _unified(setup) else setup.request.slots or 1
    return min(setup.model.trained_context * streams, 1 << 30)


def useful_context(setup: Setup) -> int:
    return min(setup.request.least_context or USEFUL_CONTEXT, largest_context(setup))


def _unified(setup: Setup) -> bool:
    request, dialect = setup.request, setup.dialect
    if request.slots is None:
        return dialect.has("--kv-unified") and request.unified is not False
    return bool(request.unified) or (request.slots == 1 and dialect.one_slot_needs_kvu)


def uses_flash(setup: Setup) -> bool:
    request, model = setup.request, setup.model
    if not model.traits.flash or request.flash is not None:
        return model.traits.flash and bool(request.flash)
    if is_quantized(request.type_v or "f16"):
        return True  # the server cannot start without it
    if not setup.correction.flash or setup.dialect.arities.get("--flash-attn") == 0:
        return False
    on_cuda = any(device.backend in ("CUDA", "ROCm") for device in setup.machine.devices)
    return not on_cuda or all(block.head_k in _CUDA_HEAD_SIZES for block in model.attention)


def can_quantize(setup: Setup) -> bool:
    whole_blocks = all(b.head_k % 32 == b.head_v % 32 == 0 for b in setup.model.attention)
    return setup.model.has_kv and whole_blocks and uses_flash(setup)


def _cache_types(setup: Setup, relief: _Relief) -> list[tuple[str, str]]:
    type_k, type_v = setup.request.type_k, setup.request.type_v
    if type_k or type_v:  # the other one follows, since most builds need a matching pair
        matching = type_k if type_k and (uses_flash(setup) or not is_quantized(type_k)) else "f16"
        return [(type_k or type_v or "f16", type_v or matching)]
    return [("f16", "f16")] + [("q8_0", "q8_0")] * (relief.any_cache and can_quantize(setup))


def _slot_choices(setup: Setup) -> list[int]:
    model, most = setup.model, setup.dialect.default_slots
    if setup.request.slots or setup.request.slot_context:
        return [setup.request.slots or most]
    if not _unified(setup):
        return [1]  # more would each get only a part of the context
    own_memory = (
        model.window or model.largest_state_bytes or setup.correction.state_bytes or setup.draft
    )
    return list(range(most, 0, -1)) if own_memory else [most]


def _projector_choices(setup: Setup) -> list[bool]:
    request = setup.request
    if not setup.projector:
        return [False]
    if request.projector_offload is False or projector_device(setup) == HOST:
        return [True]
    pinned = request.projector_offload or request.projector_device or request.gpu_only
    return [False] if pinned else [False, True]


def _groups(setup: Setup, context: int, relief: _Relief) -> Iterator[list[Settings]]:
    """The settings to try, the most preferred first. A group differs only in its slots."""
    ubatch = min(setup.request.ubatch or relief.ubatch, setup.request.batch)
    unified, flash = _unified(setup), uses_flash(setup)
    ubatch = min(ubatch, context) if setup.model.traits.cache else ubatch
    for on_host in _projector_choices(setup):
        for type_k, type_v in _cache_types(setup, relief):
            yield [
                Settings(
                    context, type_k, type_v, slots, unified, ubatch, flash, on_host, relief.paging
                )
                for slots in _slot_choices(setup)
            ]


def _grade(plan: Plan) -> Grade:
    return grade(plan.setup, plan.saved, plan.limits)


def _best_served(plans: Iterable[Plan]) -> Plan:
    """The first with good caches, or else the first of those with the best."""
    seen = []
    for plan in plans:
        if all(_grade(plan)):
            return plan
        seen.append(plan)
    return max(seen, key=_grade)


def _choose(setup: Setup, context: int, relief: _Relief, whole: bool = False) -> Plan | None:
    """The most preferred plan that no other beats by enough to be worth what it gives up."""
    groups: list[list[Plan]] = []
    for choices in _groups(setup, context, relief):
        groups.append([])
        for settings in choices:
            if (plan := evaluate(setup, settings, whole)) and plan.fits:
                groups[-1].append(plan)
                if plan.whole and all(_grade(plan)):
                    break
        if any(plan.whole and not plan.paged_bytes for plan in groups[-1]):
            break  # giving up more would bring nothing back onto a GPU
    slowest_s = min((plan.token_s for group in groups for plan in group), default=0) * WORTH_IT
    for group in groups:
        if fast_enough := [plan for plan in group if plan.token_s <= slowest_s]:
            return _best_served(fast_enough)
    return None


def _choose_context(setup: Setup, relief: _Relief) -> Plan | None:
    useful = useful_context(setup)
    base = _choose(setup, useful, relief, whole=True) or _choose(setup, useful, relief)
    if base:
        fewer = (slots for slots in _slot_choices(setup) if slots <= base.settings.slots)
        return _best_served(_grown(base, slots) for slots in fewer)
    if relief.short_context:
        return largest(
            range(CONTEXT_STEP, useful, CONTEXT_STEP), lambda c: _choose(setup, c, relief)
        )
    return None


def _grown(base: Plan, slots: int) -> Plan:
    """The base plan with the largest context that costs it little."""
    setup, top = base.setup, largest_context(base.setup)

    def with_context(context: int) -> Plan | None:
        plan = evaluate(setup, base.settings._replace(context=context, slots=slots), base.whole)
        if not plan or not plan.fits or not _leaves_room(plan, base):
            return None
        stays_fast = base.whole and not base.paged_bytes or plan.token_s <= base.token_s * WORTH_IT
        return plan if stays_fast else None

    above = (base.settings.context // CONTEXT_STEP + 1) * CONTEXT_STEP
    return with_context(top) or largest(range(above, top, CONTEXT_STEP), with_context) or base


def lowered_ubatch(plan: Plan) -> bool:
    """Whether llamafit made the micro-batch smaller than the server would have."""
    request, settings = plan.setup.request, plan.settings
    return not request.ubatch and settings.ubatch < min(
        DEFAULT_UBATCH, request.batch, settings.context
    )


def cache_is_in_ram(plan: Plan) -> bool:
    return plan.host.bytes_of("kv") > 0


def _leaves_room(plan: Plan, base: Plan) -> bool:
    """A cache in RAM takes at most half of what the weights leave, and not the caches' share."""
    if not cache_is_in_ram(plan):
        return True
    left_bytes = plan.host.available_bytes - plan.host.bytes_of("weights")
    context_bytes = plan.host.bytes_of("kv", "compute", "scratch")
    return context_bytes <= left_bytes // 2 and _grade(plan)[:3] >= _grade(base)[:3]


def largest(contexts: range, plan_for: Callable[[int], Plan | None]) -> Plan | None:
    """The plan of the largest of these contexts that has one."""
    found = []

    def has_none(context: int) -> bool:
        found.append(plan := plan_for(context))
        return plan is None

    if contexts and not has_none(contexts[0]):
        bisect_left(contexts, True, lo=1, key=has_none)
    return next((plan for plan in reversed(found) if plan), None)


def _nearest(setup: Setup) -> Plan:
    context = pinned_context(setup) or useful_context(setup)
    groups = _groups(setup, context, _Relief(any_cache=True))
    plans = (evaluate_anyway(setup, settings) for group in groups for settings in group)
    return min(plans, key=lambda plan: sum(pool.short_bytes for pool in plan.shortfalls))
