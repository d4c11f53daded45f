"""Balances the layers over several cards, so that they work on a long prompt at the same time.

A pipeline is as slow as its slowest card, so its time is no sum over the cards, and the shortest
path of `split_search` cannot find it. This moves layers from card to card while that helps.
"""

from collections.abc import Iterator
from functools import cache
from itertools import permutations
from math import inf

from llamafit.planner.evaluate import can_pipeline, complete, evaluation_of
from llamafit.planner.plan import Plan
from llamafit.planner.split_search import LayerSplitSearch, Spill, split_boundaries

Boundaries = tuple[int, ...]


def with_balanced_pipeline(plan: Plan) -> Plan:
    inputs, layer_count = plan.inputs, plan.config.layer_count
    # A further card is only taken for its speed, so that has to be known.
    are_known = all(device.bandwidth_gbps for device in inputs.machine.devices)
    devices = inputs.machine.devices if are_known else plan.placement.devices
    if len(devices) < 2 or not plan.fits or plan.spilled_bytes or inputs.request.placement.split:
        return plan
    evaluation = evaluation_of(inputs, plan.candidate)
    search = LayerSplitSearch(evaluation, devices, 0, layer_count, Spill.NOTHING, pipelined=True)

    @cache
    def seconds(bounds: Boundaries) -> float:
        if not search.all_fit(bounds) or not can_pipeline(inputs, search.placement_of(bounds)):
            return inf
        return evaluation.timer.estimate(search.placement_of(bounds)).turn_seconds

    if not (greedy := search.any_split()):
        return plan
    by_memory = split_boundaries([d.free_bytes + 1 for d in devices], len(devices), 0, layer_count)
    best = min(tuple(greedy), tuple(search.fastest_split()), tuple(by_memory), key=seconds)
    step = max(layer_count // (2 * len(devices)), 1)
    while step:
        moved = min(_moves(best, step), key=seconds, default=best)
        if seconds(moved) < seconds(best):
            best = moved
        else:
            step //= 2
    if seconds(best) >= plan.speed.turn_seconds:
        return plan
    balanced = complete(evaluation, search.placement_of(best))
    return balanced if balanced.fits and balanced.cache_grade >= plan.cache_grade else plan


def _moves(bounds: Boundaries, step: int) -> Iterator[Boundaries]:
    """Each way to hand `step` layers, or as many as it has, from one card to another."""
    for giver, taker in permutations(range(len(bounds) - 1), 2):
        if count := min(step, bounds[giver + 1] - bounds[giver]):
            low, high = sorted((giver, taker))
            shift = count if taker < giver else -count
            yield tuple(b + shift if low < i <= high else b for i, b in enumerate(bounds))
