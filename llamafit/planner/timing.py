"""Times a candidate for the score, and bounds that time for the search."""

from functools import lru_cache

from llamafit.memory.placement import Placement
from llamafit.planner import choices
from llamafit.planner.inputs import Candidate, PlanInputs, resolve
from llamafit.planner.spill import spill_chooser
from llamafit.speed.timer import TurnTimer
from llamafit.speed.turn import Speed


def timer_for(inputs: PlanInputs, candidate: Candidate) -> TurnTimer:
    """The turn is the same at any context, so many candidates share a timer."""
    return _timer(
        inputs, candidate.type_k, candidate.type_v, candidate.ubatch, candidate.pinned_weights
    )


@lru_cache(maxsize=256)
def _timer(inputs: PlanInputs, type_k: str, type_v: str, ubatch: int, pinned: bool) -> TurnTimer:
    candidate = Candidate(
        context=choices.pinned_context(inputs) or choices.trained_context(inputs),
        type_k=type_k,
        type_v=type_v,
        slots=choices.slot_counts(inputs)[-1],
        shared_cache=choices.shares_cache(inputs),
        ubatch=ubatch,
        flash=choices.uses_flash(inputs),
        pinned_weights=pinned,
    )
    return TurnTimer(resolve(inputs, candidate), choices.scored_turn(inputs))


def scored_speed(
    inputs: PlanInputs, candidate: Candidate, placement: Placement, paged_share: float = 0
) -> Speed:
    """A q8_0 cache and a small micro-batch are chosen to save memory, and never for speed. So
    where the estimate has them faster in the same placement, they get no credit for it."""
    default_ubatch = choices.default_ubatch(inputs, candidate.context)
    alike = (
        candidate,
        _unquantized(inputs, candidate),
        candidate._replace(ubatch=max(candidate.ubatch, default_ubatch)),
    )
    timers = dict.fromkeys(timer_for(inputs, each) for each in alike)
    speeds = (timer.estimate(placement, paged_share) for timer in timers)
    return max(speeds, key=lambda speed: speed.turn_seconds)


def _unquantized(inputs: PlanInputs, candidate: Candidate) -> Candidate:
    if candidate.type_k == "f16" or choices.has_given_cache_type(inputs):
        return candidate
    return candidate._replace(type_k="f16", type_v="f16")


def least_seconds(inputs: PlanInputs, candidate: Candidate) -> float:
    """No option of this candidate has a shorter turn, whatever its context and its slots."""
    fastest = _unquantized(inputs, candidate)._replace(pinned_weights=True)
    return _least_seconds(inputs, timer_for(inputs, fastest))


@lru_cache(maxsize=64)
def _least_seconds(inputs: PlanInputs, timer: TurnTimer) -> float:
    machine, layout = inputs.machine, timer.config.layout
    room = (d.free_bytes - d.margin_bytes - machine.driver_bytes(d) for d in machine.devices)
    short_bytes = max(layout.size_before[-1] - sum(max(size, 0) for size in room), 0)
    if not short_bytes or not machine.devices:
        return timer.least_seconds()
    experts = spill_chooser(layout, experts=True)  # they cost the least in RAM
    expert_bytes = min(short_bytes, experts.total_bytes(0, inputs.model.layer_count))
    read_bytes = expert_bytes * experts.read_share + short_bytes - expert_bytes
    return timer.least_seconds(short_bytes, read_bytes)
