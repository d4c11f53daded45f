"""Lists a plan's decisions: one for each setting that the user left open and the build has.

Where the score chose against the server's default, the reason is the best plan with that default.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.memory.account import MemoryAccount
from llamafit.memory.draft import devices_of
from llamafit.memory.loading import is_mapped, may_pin_weights, may_repack, metal_needs_copy
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs, draft_kinds, projector_place
from llamafit.planner.pipeline import can_pipeline
from llamafit.planner.placement import has_room_for_a_layer
from llamafit.planner.plan import Alternative, Cause, Decision, Plan, UnusedDevice
from llamafit.planner.ram_caches import choose_limits
from llamafit.planner.search import best_plan, log_ranking, nearest_plan


def solve(inputs: PlanInputs) -> Plan:
    """The best plan that fits, or else the one that comes nearest, with its decisions."""
    log_ranking(inputs)
    return add_decisions(best_plan(inputs) or nearest_plan(inputs))


def add_decisions(plan: Plan) -> Plan:
    """In the order of the command line."""
    found = [*_cache(plan), *_batch(plan), *_flash(plan), *_threads(plan), *_host(plan)]
    if plan.inputs.machine.listed:  # a build that lists no GPU may not know the flags for one
        found = [*_placement(plan), *found, *_addon_places(plan)]
    found += _addon_sizes(plan)
    return replace(plan, decisions=tuple(found))


def _against(plan: Plan, setting: str, value: Any, lost: Any) -> Decision:
    """A decision for `value` over `lost`, whose plan is what the user would get by giving it."""
    changes = {setting: lost}
    if setting == "cache.slots":
        changes["cache.shared"] = True  # -np alone would divide the context
    elif setting == "draft.type_k":
        changes["draft.type_v"] = lost
    inputs = replace(plan.inputs.change_settings(changes), may_move_weights=True)
    return Decision(setting, value, Cause.SCORE, Alternative(lost, partial(best_plan, inputs)))


def _placement(plan: Plan) -> Iterator[Decision]:
    machine, asked, placement = plan.inputs.machine, plan.inputs.request.placement, plan.placement
    if asked.gpu_layers is None:
        yield _layers(plan)
    names = tuple(device.name for device in placement.devices)
    must_name = names != machine.listed or machine.has_doubtful_devices
    if asked.devices is None and asked.split_mode != "none" and must_name:
        yield _devices(plan, names)
    elif asked.devices is None and not all(device.can_open for device in machine.all_devices):
        # With -sm none the server still opens every card that --device does not rule out.
        yield Decision("placement.devices", names, Cause.REQUIRED)
        yield Decision("placement.main_gpu", 0 if names else -1, Cause.REQUIRED)
    if not asked.split and len(names) > 1 and plan.gpu_layers:
        yield Decision("placement.split", placement.shares or placement.counts, Cause.BEST)
    if placement.moved:
        yield Decision("placement.overrides", placement.moved, Cause.NO_ROOM, Alternative(()))
    elif can_pipeline(plan.inputs, placement) and not placement.pipelined:
        # Any override turns the pipeline off, even one that moves nothing.
        yield Decision("placement.overrides", (), Cause.NO_ROOM, Alternative("pipeline"))


def _layers(plan: Plan) -> Decision:
    setting, count, most = "placement.gpu_layers", plan.gpu_layers, plan.config.layer_count
    if not plan.placement.devices:
        return Decision(setting, count, Cause.NO_GPU)
    if count == most:
        return Decision(setting, count, Cause.BEST)
    return Decision(setting, count, Cause.NO_ROOM, Alternative(most))


def _devices(plan: Plan, names: tuple[str, ...]) -> Decision:
    unused = [device for device in plan.inputs.machine.devices if device.name not in names]
    left_out = tuple(UnusedDevice(device.name, _why_unused(plan, device)) for device in unused)
    usual_order = tuple(d.name for d in plan.inputs.machine.devices if d.name in names)
    if not left_out:  # another order has a worse link first
        return Decision(
            "placement.devices", names, Cause.REQUIRED if names == usual_order else Cause.SLOWER
        )
    return Decision("placement.devices", names, left_out[0].cause, Alternative(left_out))


def _why_unused(plan: Plan, device: Device) -> Cause:
    if plan.inputs.request.placement.gpu_layers == 0:
        return Cause.FOLLOWS_USER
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
            "cache.type_v", chosen.type_v, Cause.FOLLOWS_USER if asked.type_k else Cause.REQUIRED
        )
    if asked.slots is None:
        usual = plan.inputs.build.default_slots
        if plan.inputs.users:
            yield Decision("cache.slots", chosen.slots, Cause.FOLLOWS_USER)
        elif chosen.slots >= usual:
            yield Decision("cache.slots", chosen.slots, Cause.BEST)
        elif chosen.kv_unified:
            yield _against(plan, "cache.slots", chosen.slots, usual)
        else:
            yield Decision("cache.slots", chosen.slots, Cause.FOLLOWS_USER)
    if chosen.kv_unified and not asked.shared:
        yield Decision("cache.shared", True, Cause.BEST)


def _context(plan: Plan) -> Decision:
    inputs, tokens = plan.inputs, plan.context
    if choices.given_context(inputs):
        return Decision("cache.context", tokens, Cause.FOLLOWS_USER)
    if tokens >= (trained := choices.trained_context(inputs)):
        return Decision("cache.context", tokens, Cause.BEST)
    if tokens == inputs.longest_context:
        return Decision("cache.context", tokens, Cause.LEAVES_ROOM, Alternative(trained))
    return _against(plan, "cache.context", tokens, min(2 * tokens, trained))


def _key_type(plan: Plan) -> Decision:
    chosen = plan.candidate.type_k
    if plan.inputs.request.cache.type_v:
        return Decision("cache.type_k", chosen, Cause.FOLLOWS_USER)
    if chosen == "f16":
        return Decision("cache.type_k", chosen, Cause.BEST)
    return _against(plan, "cache.type_k", chosen, "f16")


def _batch(plan: Plan) -> Iterator[Decision]:
    inputs, chosen = plan.inputs, plan.candidate.ubatch
    asked, usual = inputs.request.batch, choices.usual_ubatch(inputs)
    if not asked.ubatch and chosen not in (usual, min(usual, plan.context)):
        if choices.ubatch_follows_context(inputs):
            yield Decision("batch.ubatch", chosen, Cause.REQUIRED)
        else:
            yield _against(plan, "batch.ubatch", chosen, usual)
    if not asked.size and chosen > inputs.build.default_batch:
        yield Decision("batch.size", chosen, Cause.REQUIRED)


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


def _threads(plan: Plan) -> Iterator[Decision]:
    machine = plan.inputs.machine
    is_limited = machine.cores and machine.cores < (machine.server_threads or 0)
    if is_limited and plan.inputs.request.cpu.threads is None:
        yield Decision("cpu.threads", machine.cores, Cause.REQUIRED)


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
        elif not plan.config.generates:
            yield Decision(setting, value, Cause.UNUSED)
        else:
            yield Decision(setting, value, _why_host_cache_is_small(plan), Alternative(usual))
    if plan.candidate.pinned_weights:
        yield _pinning(plan)
    asked, config = request.host_weights, plan.config
    if config.paging and asked.repack is None and may_repack(config, plan.placement):
        yield Decision("host_weights.repack", False, Cause.REQUIRED)
    if asked.mmap is None and metal_needs_copy(config, plan.placement):
        yield Decision("host_weights.mmap", False, Cause.REQUIRED)
    yield from _without_pinned_weights(plan)
    yield from _from_headers(plan)
    yield Decision("fit", "off", Cause.REQUIRED)


def _why_host_cache_is_small(plan: Plan) -> Cause:
    inputs = plan.inputs
    if plan.host.is_nearly_full:
        return Cause.NO_ROOM
    unbounded = replace(
        inputs, machine=replace(inputs.machine, ram_given=True), host_cache_bytes=None
    )
    room_bytes = plan.host.spare_bytes + plan.host.bytes_of("checkpoints", "prompt_cache")
    would_be_larger = choose_limits(unbounded, plan.snapshot, room_bytes) != plan.limits
    return Cause.LEAVES_ROOM if would_be_larger else Cause.NO_ROOM


def _pinning(plan: Plan) -> Decision:
    if plan.inputs.build.has("--load-mode"):
        return _against(plan, "host_weights.load_mode", "none", "mmap")
    return _against(plan, "host_weights.mmap", False, True)


def _without_pinned_weights(plan: Plan) -> Iterator[Decision]:
    """Weights that are not mapped go to pinned RAM, unless the server is told otherwise."""
    config, placement, asked = plan.config, plan.placement, plan.inputs.request.host_weights
    if asked.no_host or is_mapped(config, placement) or not config.build.has("--no-host"):
        return
    if not may_pin_weights(config, placement, plan.usage[HOST, "weights"]):
        yield Decision("host_weights.no_host", True, Cause.REQUIRED)
        if plan.ram_weight_bytes and asked.repack is None:
            yield Decision("host_weights.repack", False, Cause.REQUIRED)


def _from_headers(plan: Plan) -> Iterator[Decision]:
    """What the plan took from the files, and not every server would."""
    request, kinds = plan.inputs.request, draft_kinds(plan.inputs)
    if plan.config.lazy_mode == "on" and request.host_weights.lazy_mode is None:
        yield Decision("host_weights.lazy_mode", "on", Cause.REQUIRED)
    if not set(kinds) <= set(request.draft.kinds):
        yield Decision("draft.kinds", kinds, Cause.REQUIRED)


def _addon_places(plan: Plan) -> Iterator[Decision]:
    request, machine = plan.inputs.request, plan.inputs.machine
    if plan.candidate.projector_on_host and request.projector.offload is None:
        if projector_place(plan.inputs) != HOST:
            yield _against(plan, "projector.offload", False, True)
        else:
            cause = Cause.UNSUPPORTED if machine.devices else Cause.NO_GPU
            yield Decision("projector.offload", False, cause, Alternative(True))
    if draft := plan.config.draft:
        names = tuple(device.name for device in devices_of(plan.config, plan.placement))
        is_open = request.draft.devices is None and request.placement.split_mode != "none"
        if is_open and (names != machine.listed or machine.has_doubtful_devices):
            yield Decision(
                "draft.devices", names, Cause.REQUIRED if draft.follows_output else Cause.BEST
            )
        if request.draft.gpu_layers is None:
            yield Decision("draft.gpu_layers", choices.ALL_DRAFT_LAYERS, Cause.BEST)


def _addon_sizes(plan: Plan) -> Iterator[Decision]:
    """The plan counts on these whether or not there is a GPU."""
    inputs, draft_type = plan.inputs, plan.candidate.draft_type
    joins_images = inputs.projector and inputs.projector.joins_images
    if joins_images and inputs.request.projector.batch_tokens is None:
        yield Decision("projector.batch_tokens", 1, Cause.REQUIRED)
    if plan.config.draft and draft_type != "f16":
        yield _against(plan, "draft.type_k", draft_type, "f16")
        yield Decision("draft.type_v", draft_type, Cause.REQUIRED)
