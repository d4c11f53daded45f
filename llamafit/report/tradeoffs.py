"""What a plan gave up and what it got for it. Each sentence is empty if nothing was given up."""

from typing import Any

from llamafit.memory.projector import projector_device
from llamafit.planner.evaluate import can_pipeline, evaluate
from llamafit.planner.plan import Plan
from llamafit.planner.policy import (
    DEFAULT_UBATCH,
    cache_is_in_ram,
    largest_context,
    lowered_ubatch,
    pinned_context,
    useful_context,
)
from llamafit.text import plural
from llamafit.units import MIB, format_size


def tradeoffs(plan: Plan) -> list[str]:
    parts = (context, cache_type, spill, cards, slots, ubatch, projector, checkpoints, prompt_cache)
    return [sentence for part in parts if (sentence := part(plan))]


def _otherwise(plan: Plan, **settings: Any) -> str:
    """What would happen with these settings instead."""
    other = evaluate(plan.setup, plan.settings._replace(**settings))
    if not other or not other.fits:
        return "would not fit"
    slower = f"about {max(1 - plan.token_s / other.token_s, 0.01):.0%} slower"
    if other.spilled_bytes > plan.spilled_bytes:
        more = format_size(other.spilled_bytes - plan.spilled_bytes)
        return f"would put {more}{' more' if plan.spilled_bytes else ''} on the host, {slower}"
    if other.paged_bytes > plan.paged_bytes:
        return f"would read more experts from disk, {slower}"
    return "would leave less RAM for the caches that make a second turn fast"


def context(plan: Plan) -> str:
    setup, tokens = plan.setup, plan.settings.context
    if pinned_context(setup) or tokens >= largest_context(setup):
        return ""
    if tokens < useful_context(setup):
        why = "no more fits"
    elif not plan.whole or plan.paged_bytes:
        why = "more would cost over 10% of the speed at a short context"
    elif cache_is_in_ram(plan):
        why = "more would take RAM that the rest needs"
    else:
        why = "more would not stay on the GPU"
    return f"{tokens:,} of {largest_context(setup):,} tokens: {why}. Set it with -c."


def cache_type(plan: Plan) -> str:
    request = plan.setup.request
    if request.type_k or request.type_v or plan.settings.type_k == "f16":
        return ""
    return f"{plan.settings.type_k} cache: f16 {_otherwise(plan, type_k='f16', type_v='f16')}."


def spill(plan: Plan) -> str:
    if plan.whole:
        return ""
    moved, parts = plan.placement.moved, []
    for expert, what in ((True, "experts"), (False, "FFN tensors")):
        if size := sum(piece.size_bytes for piece in moved if piece.expert == expert):
            parts.append(f"{format_size(size)} of {what}")
    if plan.setup.request.gpu_layers is None and plan.gpu_units < plan.setup.units:
        parts.append(plural(plan.setup.units - plan.gpu_units, "whole layer"))
        return f"On the host: {', '.join(parts)}. The GPUs have no room for more."
    return f"On the host: {' and '.join(parts)}, so that attention stays on the GPU."


def cards(plan: Plan) -> str:
    placement = plan.placement
    unused = [d.name for d in plan.setup.machine.devices if d not in placement.devices]
    if unused and plan.gpu_units:
        return f"{', '.join(unused)} left out: the plan is faster without."
    if can_pipeline(plan.setup, placement) and not placement.pipelined:
        return "No pipelining: its buffers do not fit, so long prompts use one card at a time."
    return ""


def slots(plan: Plan) -> str:
    setup, count = plan.setup, plan.settings.slots
    usual = setup.dialect.default_slots
    if setup.request.slots or count >= usual or not plan.settings.unified:
        return ""
    return f"{plural(count, 'slot')}: {usual} {_otherwise(plan, slots=usual)}."


def ubatch(plan: Plan) -> str:
    if not lowered_ubatch(plan):
        return ""
    size = plan.settings.ubatch
    return f"Micro-batch of {size}, which slows prompts: {DEFAULT_UBATCH} would not fit."


def projector(plan: Plan) -> str:
    machine, request = plan.setup.machine, plan.setup.request
    if not plan.settings.projector_on_host or request.projector_offload is False:
        return ""
    if projector_device(plan.setup) not in machine.listed:
        return "Projector on the host: it can only use the first GPU." if machine.devices else ""
    instead = _otherwise(plan, projector_on_host=False)
    return f"Projector on the host, which slows images: on the GPU it {instead}."


def checkpoints(plan: Plan) -> str:
    count, usual = plan.limits.checkpoints, plan.setup.dialect.default_checkpoints
    if plan.setup.request.checkpoints is not None or count >= usual:
        return ""
    each = format_size(plan.saved.checkpoint_bytes)
    if not count:
        return f"No checkpoints: RAM has no room for {each} each, so most turns start over."
    return f"{plural(count, 'checkpoint')} a slot, not {usual}: each takes {each} of RAM."


def prompt_cache(plan: Plan) -> str:
    limit, usual = plan.limits.cache_ram_mib, plan.setup.dialect.default_cache_ram_mib
    if plan.setup.request.cache_ram_mib is not None or limit >= usual:
        return ""
    if not limit:
        return (
            "No prompt cache: RAM has no room, so a conversation that loses its slot starts over."
        )
    sizes = f"{format_size(limit * MIB)}, not {format_size(usual * MIB)}"
    return f"Prompt cache of {sizes}: that is what RAM has room for."
