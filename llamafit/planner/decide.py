"""Lists a plan's decisions: one for each setting that the user left open and the build has.

A cause is never guessed. The alternative that lost is evaluated, and its plan tells why.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llamafit.core.cache_types import is_quantized
from llamafit.core.machine import HOST, Device
from llamafit.memory.account import MemoryAccount
from llamafit.memory.loading import may_repack, metal_needs_copy
from llamafit.planner import choices
from llamafit.planner.decision import Alternative, Cause, Decision, LeftOut
from llamafit.planner.evaluate import can_pipeline, evaluate
from llamafit.planner.inputs import projector_place
from llamafit.planner.placement import has_room_for_a_layer
from llamafit.planner.plan import Plan


def with_decisions(plan: Plan) -> Plan:
    """In the order of the command line."""
    found = [*_cache(plan), *_batch(plan), *_flash(plan), *_host(plan)]
    if plan.inputs.machine.listed:  # a build that lists no GPU may not know the flags for one
        found = [*_placement(plan), *found, *_addons(plan)]
    return replace(plan, decisions=tuple(found))


def _against(plan: Plan, setting: str, value: Any, lost: Any, **changes: Any) -> Decision:
    """A decision for `value` over `lost`, whose candidate has these changes."""
    other = evaluate(plan.inputs, plan.candidate._replace(**changes))
    if not other or not other.fits:
        return Decision(setting, value, Cause.NO_ROOM, Alternative(lost))
    if other.spilled_bytes > plan.spilled_bytes:
        cause = Cause.SPILLS
    elif other.paged_bytes > plan.paged_bytes:
        cause = Cause.PAGES
    elif other.speed.turn_seconds > plan.speed.turn_seconds * choices.NOTICEABLE:
        cause = Cause.SLOWER
    elif other.host.bytes_of("kv") or other.cache_grade < plan.cache_grade:
        cause = Cause.TAKES_RAM
    else:
        cause = Cause.NOT_WORTH_A_PROBE if plan.measured else Cause.SLOWER
    alternative = Alternative(lost, other.spilled_bytes, other.speed.turn_seconds)
    return Decision(setting, value, cause, alternative)


def _placement(plan: Plan) -> Iterator[Decision]:
    machine, asked, placement = plan.inputs.machine, plan.inputs.request.placement, plan.placement
    if asked.gpu_layers is None:
        yield _layers(plan)
    names = tuple(device.name for device in placement.devices)
    if asked.devices is None and asked.split_mode != "none" and names != machine.listed:
        yield _devices(plan, names)
    if not asked.split and len(names) > 1 and plan.gpu_layers:
        yield Decision("placement.split", placement.counts, Cause.BEST)
    if placement.moved:
        yield Decision("placement.overrides", placement.moved, Cause.NO_ROOM, Alternative(()))
    elif can_pipeline(plan.inputs, placement) and not placement.pipelined:
        # Any override turns the pipeline off, even one that moves nothing.
        yield Decision("placement.overrides", (), Cause.NO_ROOM, Alternative("pipeline"))


def _layers(plan: Plan) -> Decision:
    setting, count, most = "placement.gpu_layers", plan.gpu_layers, plan.config.layer_count
    if not plan.inputs.machine.devices:
        return Decision(setting, count, Cause.NO_GPU)
    if count == most:
        return Decision(setting, count, Cause.BEST)
    return Decision(setting, count, Cause.NO_ROOM, Alternative(most))


def _devices(plan: Plan, names: tuple[str, ...]) -> Decision:
    unused = [device for device in plan.inputs.machine.devices if device.name not in names]
    left_out = tuple(LeftOut(device.name, _why_unused(plan, device)) for device in unused)
    if not left_out:
        return Decision("placement.devices", names, Cause.REQUIRED)
    return Decision("placement.devices", names, left_out[0].cause, Alternative(left_out))


def _why_unused(plan: Plan, device: Device) -> Cause:
    if plan.inputs.request.placement.gpu_layers == 0:
        return Cause.FOLLOWS_PIN
    if not has_room_for_a_layer(MemoryAccount(plan.config), plan.placement, device):
        return Cause.NO_ROOM
    return Cause.SLOWER


def _cache(plan: Plan) -> Iterator[Decision]:
    asked, chosen = plan.inputs.request.cache, plan.candidate
    if asked.context is None:
        yield _context(plan)
    if asked.type_k is None:
        yield _key_type(plan)
    if asked.type_v is None:
        yield Decision(
            "cache.type_v", chosen.type_v, Cause.FOLLOWS_PIN if asked.type_k else Cause.REQUIRED
        )
    if asked.slots is None:
        usual = plan.inputs.build.default_slots
        if chosen.slots >= usual:
            yield Decision("cache.slots", chosen.slots, Cause.BEST)
        elif chosen.shared_cache:
            yield _against(plan, "cache.slots", chosen.slots, usual, slots=usual)
        else:
            yield Decision("cache.slots", chosen.slots, Cause.FOLLOWS_PIN)
    if chosen.shared_cache and not asked.shared:
        yield Decision("cache.shared", True, Cause.BEST)


def _context(plan: Plan) -> Decision:
    tokens, most = plan.candidate.context, choices.largest_context(plan.inputs)
    if choices.pinned_context(plan.inputs):
        return Decision("cache.context", tokens, Cause.FOLLOWS_PIN)
    if tokens >= most:
        return Decision("cache.context", tokens, Cause.BEST)
    longer = min(tokens + choices.CONTEXT_STEP, most)
    return _against(plan, "cache.context", tokens, most, context=longer)


def _key_type(plan: Plan) -> Decision:
    chosen = plan.candidate.type_k
    if plan.inputs.request.cache.type_v:
        return Decision("cache.type_k", chosen, Cause.FOLLOWS_PIN)
    if chosen == "f16":
        return Decision("cache.type_k", chosen, Cause.BEST)
    return _against(plan, "cache.type_k", chosen, "f16", type_k="f16", type_v="f16")


def _batch(plan: Plan) -> Iterator[Decision]:
    usual, chosen = choices.usual_ubatch(plan.inputs), plan.candidate
    if not plan.inputs.request.batch.ubatch and chosen.ubatch < min(usual, chosen.context):
        yield _against(plan, "batch.ubatch", chosen.ubatch, usual, ubatch=usual)


def _flash(plan: Plan) -> Iterator[Decision]:
    inputs, placement = plan.inputs, plan.placement
    if inputs.request.cache.flash is not None:
        return
    if not plan.candidate.flash:
        if not inputs.build.flash_is_switch:
            yield Decision("cache.flash", False, Cause.UNSUPPORTED, Alternative(True))
        return
    # `auto` gives up when a block on the host has its attention sinks copied to a GPU.
    copies_blocks = bool(placement.devices) and placement.first > 0
    copies_sinks = copies_blocks and any("attn_sinks" in t.name for t in inputs.model.tensors)
    if copies_sinks or is_quantized(inputs.request.cache.type_v or "f16"):
        yield Decision("cache.flash", True, Cause.REQUIRED)


def _host(plan: Plan) -> Iterator[Decision]:
    request, build, limits = plan.inputs.request, plan.inputs.build, plan.limits
    for setting, value, usual in (
        ("host_caches.cache_ram_mib", limits.cache_ram_mib, build.default_cache_ram_mib),
        ("host_caches.checkpoints", limits.checkpoints, build.default_checkpoints),
    ):
        if request.is_given(setting):
            continue
        if value >= usual:
            yield Decision(setting, value, Cause.BEST)
        else:
            yield Decision(setting, value, Cause.NO_ROOM, Alternative(usual))
    asked, config = request.host_weights, plan.config
    if config.paging and asked.repack is None and may_repack(config, plan.placement):
        yield Decision("host_weights.repack", False, Cause.REQUIRED)
    if asked.mmap is None and metal_needs_copy(config, plan.placement):
        yield Decision("host_weights.mmap", False, Cause.REQUIRED)
    yield Decision("fit", "off", Cause.REQUIRED)


def _addons(plan: Plan) -> Iterator[Decision]:
    request, machine = plan.inputs.request, plan.inputs.machine
    if plan.candidate.projector_on_host and request.projector.offload is None:
        if projector_place(plan.inputs) != HOST:
            yield _against(plan, "projector.offload", False, True, projector_on_host=False)
        else:
            cause = Cause.UNSUPPORTED if machine.devices else Cause.NO_GPU
            yield Decision("projector.offload", False, cause, Alternative(True))
    if draft := plan.config.draft:
        names = tuple(device.name for device in draft.devices)
        is_open = request.draft.devices is None and request.placement.split_mode != "none"
        if is_open and names != machine.listed:
            yield Decision("draft.devices", names, Cause.BEST)
        if request.draft.gpu_layers is None:
            yield Decision("draft.gpu_layers", choices.ALL_DRAFT_LAYERS, Cause.BEST)
