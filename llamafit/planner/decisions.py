"""Lists a plan's decisions: one for each setting that the user left open and the build has.

Where the score chose against the server's default, the reason is the best plan with that default.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from llamafit.advice import Reason
from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.memory.account import MemoryAccount
from llamafit.memory.draft import draft_devices
from llamafit.memory.loading import is_mapped, may_pin_weights, may_repack, metal_needs_copy
from llamafit.model.drafts import MTP
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs, draft_kinds, mtp_ubatch, projector_place
from llamafit.planner.pipeline import can_pipeline
from llamafit.planner.placement import has_room_for_a_layer
from llamafit.planner.plan import Decision, Plan, UnusedDevice, decide
from llamafit.planner.rereading import checkpoint_step
from llamafit.planner.search import best_plan, log_ranking, nearest_plan
from llamafit.planner.tight_lines import best_plan_for_line


def solve(inputs: PlanInputs) -> Plan:
    """The best plan that fits, or else the one that comes nearest, with its decisions."""
    log_ranking(inputs)
    return add_decisions(best_plan(inputs) or nearest_plan(inputs))


def add_decisions(plan: Plan) -> Plan:
    """Adds the plan's decisions, in the order of the command line."""
    found = [*_cache(plan), *_batch(plan), *_flash(plan), *_threads(plan)]
    found += [*_ram_caches(plan), *_loading(plan)]
    if plan.inputs.machine.listed:  # a build that lists no GPU may not know the flags for one
        found = [*_placement(plan), *found, *_addon_places(plan)]
    found += [*_addon_sizes(plan), *_mtp(plan)]
    return replace(plan, decisions=tuple(found))


def _by_score(plan: Plan, setting: AnySetting, value: Any, rejected: Any) -> Decision:
    """A decision for `value` over `rejected`, with a search for the plan that the latter gives."""
    changes: dict[AnySetting, Any] = {setting: rejected}
    if setting == Settings.swa_full:
        # No flag turns it off, but llamafit leaves it out where the user asks for checkpoints.
        changes = {Settings.ctx_checkpoints: plan.inputs.build.default_checkpoints}
    elif setting == Settings.cache_type_k_draft:
        changes[Settings.cache_type_v_draft] = rejected
    inputs = replace(plan.inputs.change_settings(changes), may_move_weights=True)
    return decide(
        setting, value, Reason.SCORE, rejected=rejected, search=partial(best_plan_for_line, inputs)
    )


def _placement(plan: Plan) -> Iterator[Decision]:
    machine, settings, placement = plan.inputs.machine, plan.inputs.settings, plan.placement
    if settings.gpu_layers is None:
        yield _layers(plan)
    names = tuple(device.name for device in placement.devices)
    must_name = names != machine.listed or machine.has_uncertain_device_choice
    if settings.devices is None and settings.split_mode != "none" and must_name:
        yield _devices(plan, names)
    elif settings.devices is None and not all(device.can_open for device in machine.all_devices):
        # With -sm none the server still opens every card that --device does not rule out.
        yield decide(Settings.devices, names, Reason.REQUIRED)
        yield decide(Settings.main_gpu, 0 if names else -1, Reason.REQUIRED)
    if not settings.tensor_split and len(names) > 1 and plan.gpu_layers:
        yield decide(Settings.tensor_split, placement.shares or placement.counts, Reason.BEST)
    if placement.moved:
        yield decide(Settings.override_tensor, placement.moved, Reason.NO_ROOM, rejected=())
    elif can_pipeline(plan.inputs, placement) and not placement.pipelined:
        # Any override turns the pipeline off, even one that moves nothing.
        yield decide(Settings.override_tensor, (), Reason.NO_ROOM, rejected="pipeline")


def _layers(plan: Plan) -> Decision:
    setting, count, most = Settings.gpu_layers, plan.gpu_layers, plan.config.layer_count
    if not plan.placement.devices:
        return decide(setting, count, Reason.NO_GPU)
    if count == most:
        return decide(setting, count, Reason.BEST)
    return decide(setting, count, Reason.NO_ROOM, rejected=most)


def _devices(plan: Plan, names: tuple[str, ...]) -> Decision:
    unused = [device for device in plan.inputs.machine.devices if device.name not in names]
    left_out = tuple(UnusedDevice(device.name, _why_unused(plan, device)) for device in unused)
    usual_order = tuple(d.name for d in plan.inputs.machine.devices if d.name in names)
    if not left_out:  # the usual order would put a slower link first
        return decide(
            Settings.devices, names, Reason.REQUIRED if names == usual_order else Reason.SLOWER
        )
    return decide(Settings.devices, names, left_out[0].reason, rejected=left_out)


def _why_unused(plan: Plan, device: Device) -> Reason:
    if plan.inputs.settings.gpu_layers == 0:
        return Reason.FOLLOWS_USER
    if not has_room_for_a_layer(MemoryAccount(plan.config), plan.placement, device):
        return Reason.NO_ROOM
    return Reason.SLOWER


def _cache(plan: Plan) -> Iterator[Decision]:
    settings, chosen = plan.inputs.settings, plan.candidate
    if settings.ctx_size is None:
        yield _context(plan)
    if settings.cache_type_k is None:
        yield _key_type(plan)
    if settings.cache_type_v is None:
        yield decide(
            Settings.cache_type_v,
            chosen.type_v,
            Reason.FOLLOWS_USER if settings.cache_type_k else Reason.REQUIRED,
        )
    if settings.parallel is None:
        yield decide(Settings.parallel, chosen.slots, _why_slots(plan))
    if chosen.kv_unified and not settings.kv_unified:
        yield decide(Settings.kv_unified, True, Reason.BEST)
    if chosen.swa_full:
        yield _by_score(plan, Settings.swa_full, True, False)


def _why_slots(plan: Plan) -> Reason:
    if choices.may_add_slots(plan.inputs) or not plan.inputs.holds_conversations:
        return Reason.BEST
    return Reason.FOLLOWS_USER


def _context(plan: Plan) -> Decision:
    inputs, total, each = plan.inputs, plan.context, plan.base_context
    if choices.given_context(inputs):
        return decide(Settings.ctx_size, total, Reason.FOLLOWS_USER)
    if each >= (trained := choices.trained_context(inputs)):
        return decide(Settings.ctx_size, total, Reason.BEST)
    if each == inputs.longest_context:
        return decide(Settings.ctx_size, total, Reason.LEAVES_ROOM, rejected=trained)
    return _by_score(plan, Settings.ctx_size, total, min(2 * each, trained))


def _key_type(plan: Plan) -> Decision:
    chosen = plan.candidate.type_k
    if plan.inputs.settings.cache_type_v:
        return decide(Settings.cache_type_k, chosen, Reason.FOLLOWS_USER)
    if chosen == "f16":
        return decide(Settings.cache_type_k, chosen, Reason.BEST)
    return _by_score(plan, Settings.cache_type_k, chosen, "f16")


def _batch(plan: Plan) -> Iterator[Decision]:
    inputs, chosen = plan.inputs, plan.candidate.ubatch
    settings, default = inputs.settings, choices.usual_ubatch(inputs)
    if not settings.ubatch_size and chosen not in (default, min(default, plan.context)):
        if choices.ubatch_follows_context(inputs):
            yield decide(Settings.ubatch_size, chosen, Reason.REQUIRED)
        else:
            yield _by_score(plan, Settings.ubatch_size, chosen, default)
    if not settings.batch_size and chosen > inputs.build.default_batch:
        yield decide(Settings.batch_size, chosen, Reason.REQUIRED)


def _flash(plan: Plan) -> Iterator[Decision]:
    inputs, placement = plan.inputs, plan.placement
    if inputs.settings.flash_attn is not None:
        return
    if not plan.candidate.flash:
        if not inputs.build.flash_is_switch:
            yield decide(Settings.flash_attn, False, Reason.UNSUPPORTED, rejected=True)
        return
    # `auto` gives up when a block on the host has its attention sinks copied to a GPU.
    copies_blocks = bool(placement.devices) and placement.first > 0
    copies_sinks = copies_blocks and any("attn_sinks" in t.name for t in inputs.model.tensors)
    if copies_sinks or is_quantized(inputs.settings.cache_type_v or "f16"):
        yield decide(Settings.flash_attn, True, Reason.REQUIRED)


def _threads(plan: Plan) -> Iterator[Decision]:
    machine, settings = plan.inputs.machine, plan.inputs.settings
    if settings.threads is None and machine.server_threads not in (None, machine.threads):
        yield decide(Settings.threads, machine.threads, Reason.REQUIRED)


def _ram_caches(plan: Plan) -> Iterator[Decision]:
    inputs, settings, limits = plan.inputs, plan.inputs.settings, plan.limits
    if settings.cache_ram is None:
        reason = Reason.BEST if inputs.holds_conversations else Reason.UNUSED
        yield decide(Settings.cache_ram, limits.cache_ram_mib, reason)
    if settings.ctx_checkpoints is None:
        reason = Reason.BEST if inputs.generates else Reason.UNUSED
        yield decide(Settings.ctx_checkpoints, limits.checkpoints, reason)
    can_spread = (
        plan.snapshot.checkpoint_bytes and inputs.holds_conversations and not plan.lacks_checkpoints
    )
    if can_spread and settings.checkpoint_min_step is None and settings.checkpoint_every is None:
        step = checkpoint_step(plan.snapshot, limits.checkpoints)
        if inputs.build.has("--checkpoint-min-step"):
            yield decide(Settings.checkpoint_min_step, step, Reason.BEST)
        elif inputs.build.has("--checkpoint-every-n-tokens"):
            yield decide(Settings.checkpoint_every, step, Reason.BEST)
    has_own_caches = choices.chooses_slots(inputs) and plan.config.cache.streams > 1
    if has_own_caches and limits.cache_ram_mib and settings.cache_idle_slots is None:
        yield decide(Settings.cache_idle_slots, False, Reason.BEST)


def _loading(plan: Plan) -> Iterator[Decision]:
    settings = plan.inputs.settings
    if plan.candidate.pinned_weights:
        yield _pinned_loading(plan)
    config = plan.config
    if config.paging and settings.repack is None and may_repack(config, plan.placement):
        yield decide(Settings.repack, False, Reason.REQUIRED)
    if settings.mmap is None and metal_needs_copy(config, plan.placement):
        yield decide(Settings.mmap, False, Reason.REQUIRED)
    yield from _avoid_pinned_ram(plan)
    yield from _from_headers(plan)
    yield decide(Settings.fit, "off", Reason.REQUIRED)


def _pinned_loading(plan: Plan) -> Decision:
    if plan.inputs.build.has("--load-mode"):
        return _by_score(plan, Settings.load_mode, "none", "mmap")
    return _by_score(plan, Settings.mmap, False, True)


def _avoid_pinned_ram(plan: Plan) -> Iterator[Decision]:
    """Weights that are not mapped go to pinned RAM, unless the server is told otherwise."""
    config, placement, settings = plan.config, plan.placement, plan.inputs.settings
    if settings.no_host or is_mapped(config, placement) or not config.build.has("--no-host"):
        return
    if not may_pin_weights(config, placement, plan.usage[HOST, "weights"]):
        yield decide(Settings.no_host, True, Reason.REQUIRED)
        if plan.ram_weight_bytes and settings.repack is None:
            yield decide(Settings.repack, False, Reason.REQUIRED)


def _from_headers(plan: Plan) -> Iterator[Decision]:
    """Settings that the plan read from the files, and that not every build would infer."""
    settings, kinds = plan.inputs.settings, draft_kinds(plan.inputs)
    if plan.config.lazy_mode == "on" and settings.lazy_mode is None:
        yield decide(Settings.lazy_mode, "on", Reason.REQUIRED)
    if not set(kinds) <= set(settings.spec_type):
        yield decide(Settings.spec_type, kinds, Reason.REQUIRED)


def _addon_places(plan: Plan) -> Iterator[Decision]:
    settings, machine = plan.inputs.settings, plan.inputs.machine
    if plan.candidate.projector_on_host and settings.mmproj_offload is None:
        if projector_place(plan.inputs) != HOST:
            yield _by_score(plan, Settings.mmproj_offload, False, True)
        else:
            cause = Reason.UNSUPPORTED if machine.devices else Reason.NO_GPU
            yield decide(Settings.mmproj_offload, False, cause, rejected=True)
    if draft := plan.config.draft:
        names = tuple(device.name for device in draft_devices(plan.config, plan.placement))
        is_open = settings.devices_draft is None and settings.split_mode != "none"
        if is_open and (names != machine.listed or machine.has_uncertain_device_choice):
            yield decide(
                Settings.devices_draft,
                names,
                Reason.REQUIRED if draft.follows_output else Reason.BEST,
            )
        if settings.gpu_layers_draft is None:
            yield decide(Settings.gpu_layers_draft, choices.ALL_DRAFT_LAYERS, Reason.BEST)


def _addon_sizes(plan: Plan) -> Iterator[Decision]:
    """Settings that bound the projector and the draft, with or without a GPU."""
    inputs, draft_type = plan.inputs, plan.candidate.draft_type
    joins_images = inputs.projector and inputs.projector.joins_images
    if joins_images and inputs.settings.mtmd_batch_max_tokens is None:
        yield decide(Settings.mtmd_batch_max_tokens, 1, Reason.REQUIRED)
    if plan.config.draft and draft_type != "f16":
        yield _by_score(plan, Settings.cache_type_k_draft, draft_type, "f16")
        yield decide(Settings.cache_type_v_draft, draft_type, Reason.REQUIRED)


def _mtp(plan: Plan) -> Iterator[Decision]:
    inputs, tokens = plan.inputs, plan.candidate.mtp_tokens
    if not tokens:
        return
    yield _by_score(plan, Settings.spec_type, (MTP,), ("none",))
    if inputs.settings.draft_max is None and tokens != inputs.build.default_draft_tokens:
        yield decide(Settings.draft_max, tokens, Reason.BEST)
    if ubatch := mtp_ubatch(inputs, plan.candidate.ubatch):
        yield decide(Settings.ubatch_size_draft, ubatch, Reason.BEST)
