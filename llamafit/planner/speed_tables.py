"""The speeds that `explain` shows: as the context fills, and for other contexts and cache types."""

from typing import NamedTuple

from llamafit.llamacpp.settings import Changes, Settings
from llamafit.planner import choices
from llamafit.planner.plan import Plan
from llamafit.planner.suggestions import best_plan_with
from llamafit.speed.processors import host_gbps, link_byte_seconds
from llamafit.speed.timer import Speed, TurnTimer
from llamafit.turn import Turn

_FIRST_DEPTH = 8192
_DEPTH_FACTOR = 4
_GRID_ROWS = 6
_OTHER_CONTEXTS = 4
_APART = 1.2  # a context that is nearer to the plan's would say nothing new


class DepthSpeeds(NamedTuple):
    by_depth: dict[int, Speed]  # from an empty conversation to a full one
    fill_seconds: float  # to read one prompt that is as long as a conversation can be
    # The rates that these speeds count on.
    ram_gbps: float
    link_gbps: float | None  # of the main GPU


def speeds_by_depth(plan: Plan) -> DepthSpeeds:
    full = longest_conversation(plan)
    depths, depth = [0], _FIRST_DEPTH
    while 1.5 * depth <= full:  # a row just short of the last would say nothing new
        depths.append(depth)
        depth *= _DEPTH_FACTOR
    return DepthSpeeds(
        by_depth={depth: speed_at(plan, depth) for depth in [*depths, full]},
        fill_seconds=_timed(plan, Turn(prompt=full, reply=0, depth=0)).turn_seconds,
        ram_gbps=host_gbps(plan.inputs.machine),
        link_gbps=1e-9 / link_byte_seconds(main_gpu)
        if (main_gpu := plan.placement.main_gpu)
        else None,
    )


def longest_conversation(plan: Plan) -> int:
    return max(plan.config.cache.slot_tokens, 1)


def speed_at(plan: Plan, depth: int) -> Speed:
    """The speed of the plan's turn, with every token at this depth of the conversation."""
    turn = plan.turn
    # The timer starts a turn at its depth, and takes each phase at its middle.
    prompt = _timed(plan, turn._replace(depth=max(depth - turn.prompt // 2, 0)))
    reply = _timed(plan, turn._replace(prompt=0, depth=max(depth - turn.reply // 2, 0)))
    seconds = turn.users * turn.prompt / prompt.prompt_tps
    if reply.generation_tps:
        seconds += turn.reply / reply.generation_tps
    return reply._replace(prompt_tps=prompt.prompt_tps, turn_seconds=seconds)


def _timed(plan: Plan, turn: Turn) -> Speed:
    return TurnTimer(plan.config, turn).estimate(plan.placement, plan.paged_share)


class GridCell(NamedTuple):
    plan: Plan
    full: Speed  # with its context full

    @property
    def token_seconds(self) -> float:
        """The seconds for each token of the turn, of which a short context holds only a part."""
        return self.full.turn_seconds / (self.plan.turn.prompt + self.plan.turn.reply)


ContextGrid = dict[int, dict[str, GridCell | None]]


def grid(plan: Plan) -> ContextGrid:
    """The plan for each context and cache type, with the user's other settings unchanged."""
    inputs = plan.inputs
    top = choices.largest_context(inputs)
    contexts = sorted({*_round_contexts(plan)[: _GRID_ROWS - 1], top, plan.context})
    types = ("f16", "q8_0", "q4_0") if choices.can_quantize(inputs) else ("f16",)
    chosen = plan.candidate.context, plan.candidate.type_k, plan.candidate.type_v

    def plan_for(context: int, kind: str) -> Plan | None:
        changes: Changes = {
            Settings.ctx_size: context,
            Settings.cache_type_k: kind,
            Settings.cache_type_v: kind,
        }
        other = best_plan_with(inputs, changes)
        if other and (context, kind, kind) == chosen:
            # Some prices depend on whether -c is given, so this may still be another plan.
            is_the_same = (other.placement, other.speed) == (plan.placement, plan.speed)
            return plan if is_the_same else other
        return other

    def cell(context: int, kind: str) -> GridCell | None:
        other = plan_for(context, kind)
        return GridCell(other, speed_at(other, longest_conversation(other))) if other else None

    return {context: {kind: cell(context, kind) for kind in types} for context in contexts}


def other_contexts(plan: Plan) -> list[Plan]:
    """The plans for the round contexts that are nearest to this plan's, and for the longest."""
    top = choices.largest_context(plan.inputs)
    nearest = [c for c in _round_contexts(plan) if max(c / plan.context, plan.context / c) > _APART]
    if top == plan.context:
        contexts = sorted(set(nearest[:_OTHER_CONTEXTS]))
    else:
        contexts = sorted({*nearest[: _OTHER_CONTEXTS - 1], top})
    plans = (best_plan_with(plan.inputs, {Settings.ctx_size: context}) for context in contexts)
    return [other for other in plans if other]


def _round_contexts(plan: Plan) -> list[int]:
    """Those below the longest, the nearest to the plan's first."""
    top, streams = choices.largest_context(plan.inputs), plan.config.cache.streams
    shortest = 4096 if streams == 1 else 1024 * streams  # round numbers for each conversation
    usual = [context for context in (shortest << step for step in range(19)) if context < top]
    return sorted(usual, key=lambda c: max(c / plan.context, plan.context / c))
