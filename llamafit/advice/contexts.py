"""The speeds that `explain` shows: as the context fills, and for other contexts and cache types."""

from typing import Any, NamedTuple

from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner import choices
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change, what_if
from llamafit.speed.processors import host_gbps, link_byte_seconds
from llamafit.speed.timer import Speed

_FIRST_DEPTH = 8192
_DEPTH_FACTOR = 4
_GRID_ROWS = 6
_OTHER_CONTEXTS = 4
_APART = 1.2  # a context that is nearer to the plan's would say nothing new


class DepthSpeeds(NamedTuple):
    by_depth: dict[int, Speed]  # from an empty conversation to a full one
    # The rates that these speeds count on.
    ram_gbps: float
    link_gbps: float | None  # of the main GPU


def speeds_by_depth(plan: Plan) -> DepthSpeeds:
    full = plan.conversation_tokens
    depths, depth = [0], _FIRST_DEPTH
    while 1.5 * depth <= full:  # a row just short of the last would say nothing new
        depths.append(depth)
        depth *= _DEPTH_FACTOR
    main_gpu = plan.placement.main_gpu
    return DepthSpeeds(
        by_depth={depth: plan.speed_at(depth) for depth in [*depths, full]},
        ram_gbps=host_gbps(plan.inputs.machine),
        link_gbps=1e-9 / link_byte_seconds(main_gpu) if main_gpu else None,
    )


class GridRow(NamedTuple):
    context: int
    streams: int  # the separate caches that it is divided into


ContextGrid = dict[GridRow, dict[str, Plan | None]]


def grid(plan: Plan) -> ContextGrid:
    """Return the plan for each context and cache type, with the user's other settings unchanged."""
    inputs = plan.inputs
    others = [*_round_contexts(plan)[: _GRID_ROWS - 1], choices.largest_context(inputs)]
    own_row = GridRow(plan.context, plan.config.cache.streams)
    rows = sorted({own_row, *(GridRow(each, choices.stream_count(inputs)) for each in others)})
    types = ("f16", "q8_0", "q4_0") if choices.can_quantize(inputs) else ("f16",)
    chosen = own_row, plan.candidate.type_k, plan.candidate.type_v

    def plan_for(row: GridRow, kind: str) -> Plan | None:
        changes: dict[AnySetting, Any] = {
            Settings.ctx_size: row.context,
            Settings.cache_type_k: kind,
            Settings.cache_type_v: kind,
        }
        if row.streams != choices.stream_count(inputs):
            changes[Settings.parallel] = row.streams
        outcome = what_if(plan, Change(changes))
        other = outcome.after if outcome else None
        if other and (row, kind, kind) == chosen:
            # Some penalties depend on whether -c is given, so this may still be another plan.
            is_the_same = (other.placement, other.speed) == (plan.placement, plan.speed)
            return plan if is_the_same else other
        return other

    return {row: {kind: plan_for(row, kind) for kind in types} for row in rows}


def other_contexts(plan: Plan) -> list[Plan]:
    """Return the plans for the round contexts nearest to this plan's, and for the longest."""
    top = choices.largest_context(plan.inputs)
    nearest = [context for context in _round_contexts(plan) if _distance(plan, context) > _APART]
    if top == plan.context:
        contexts = sorted(set(nearest[:_OTHER_CONTEXTS]))
    else:
        contexts = sorted({*nearest[: _OTHER_CONTEXTS - 1], top})
    outcomes = (what_if(plan, Change({Settings.ctx_size: context})) for context in contexts)
    return [outcome.after for outcome in outcomes if outcome]


def _round_contexts(plan: Plan) -> list[int]:
    """Return the round contexts below the longest, the nearest to the plan's first."""
    top, streams = choices.largest_context(plan.inputs), choices.stream_count(plan.inputs)
    shortest = 4096 if streams == 1 else 1024 * streams  # round numbers for each conversation
    usual = [context for context in (shortest << step for step in range(19)) if context < top]
    return sorted(usual, key=lambda context: _distance(plan, context))


def _distance(plan: Plan, context: int) -> float:
    """The factor by which this context is longer or shorter than the plan's."""
    return max(context / plan.base_context, plan.base_context / context)
