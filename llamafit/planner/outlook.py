"""How a plan's speed falls as its context fills."""

from typing import NamedTuple

from llamafit.core.turn import Turn
from llamafit.planner.plan import Plan
from llamafit.speed.processors import host_gbps, link_byte_seconds
from llamafit.speed.timer import TurnTimer
from llamafit.speed.turn import Speed

_FIRST_DEPTH = 8192
_DEPTH_FACTOR = 4


class Outlook(NamedTuple):
    by_depth: dict[int, Speed]  # from an empty conversation to a full one
    fill_seconds: float  # to read one prompt that is as long as a conversation can be
    # The rates that these speeds count on.
    ram_gbps: float
    link_gbps: float | None  # of the lead


def outlook(plan: Plan) -> Outlook:
    full = longest_conversation(plan)
    depths, depth = [0], _FIRST_DEPTH
    while 1.5 * depth <= full:  # a row just short of the last would say nothing new
        depths.append(depth)
        depth *= _DEPTH_FACTOR
    return Outlook(
        by_depth={depth: speed_at(plan, depth) for depth in [*depths, full]},
        fill_seconds=_timed(plan, Turn(prompt=full, reply=0, depth=0)).turn_seconds,
        ram_gbps=host_gbps(plan.inputs.machine),
        link_gbps=1e-9 / link_byte_seconds(lead) if (lead := plan.placement.lead) else None,
    )


def longest_conversation(plan: Plan) -> int:
    return max(plan.config.cache.slot_tokens, 1)


def speed_at(plan: Plan, depth: int) -> Speed:
    """Of the plan's turn, with every token of it that deep in its conversation."""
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
