"""Balances the layers over several cards, so that they work on a long prompt at the same time.

A pipeline is as slow as its slowest card, so its time is no sum over the cards, and the shortest
path of `layer_split` cannot find it. This moves layers from card to card while that helps.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise, permutations
from math import inf

from llamafit.hardware.machine import Device
from llamafit.memory.placement import Placement
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.layer_split import Evaluation, LayerSplitSearch, MayMove, split_boundaries

Boundaries = tuple[int, ...]


def can_pipeline(inputs: PlanInputs, placement: Placement) -> bool:
    """True if the server would run the cards as a pipeline (the constructor of llama_context)."""
    return len(placement.devices) > 1 and _could_pipeline(inputs, placement)


def _could_pipeline(inputs: PlanInputs, placement: Placement) -> bool:
    settings = inputs.settings
    return (
        sum(placement.counts) == inputs.model.layer_count
        and settings.split_mode == "layer"
        and settings.kv_offload
        and not (placement.moved or settings.override_tensor)
    )


def balanced_pipeline(
    evaluation: Evaluation, devices: Sequence[Device], fastest: Placement
) -> Placement | None:
    """`fastest` is the best placement on these devices without a pipeline."""
    inputs, layer_count = evaluation.inputs, evaluation.inputs.model.layer_count
    # A further card is only taken for its speed, so that has to be known.
    if not all(device.bandwidth_gbps for device in devices):
        devices = fastest.devices
    if len(devices) < 2 or not _could_pipeline(inputs, fastest):
        return None
    search = LayerSplitSearch(evaluation, devices, 0, layer_count, MayMove.NOTHING, pipelined=True)
    if not (greedy := search.any_split()):
        return None

    @cache
    def seconds(bounds: Boundaries) -> float:
        runs = [(d, *run) for d, run in zip(devices, pairwise(bounds), strict=True)]
        listed = [
            device for device, start, end in runs if start < end or device.name in search.kept
        ]
        if len(listed) < 2 or not search.all_fit(bounds):
            return inf
        return evaluation.timer.pipeline_seconds(runs, search.uploader)

    best = tuple(greedy)
    if not search.given_split:
        for shares in _starting_shares(devices, fastest):
            bounds = tuple(split_boundaries(shares, len(devices), 0, layer_count))
            best = min(best, bounds, key=seconds)
        step = max(layer_count // (2 * len(devices)), 1)
        while step:
            moved = min(_moves(best, step), key=seconds, default=best)
            if seconds(moved) < seconds(best):
                best = moved
            else:
                step //= 2
    return search.placement_of(best) if seconds(best) < inf else None


def _starting_shares(devices: Sequence[Device], fastest: Placement) -> Iterator[Sequence[float]]:
    """Moving a few layers at a time seldom empties a card, so some starts use only the fastest."""
    counts = {device.name: end - start for device, start, end in fastest.ranges()}
    yield [counts.get(device.name, 0) for device in devices]
    yield [device.free_bytes + 1 for device in devices]
    ranked = sorted(devices, key=lambda d: (d.bandwidth_gbps or 0, d.free_bytes), reverse=True)
    for count in range(2, len(devices) + 1):
        yield [(d.bandwidth_gbps or 1) if d in ranked[:count] else 0 for d in devices]


def _moves(bounds: Boundaries, step: int) -> Iterator[Boundaries]:
    """Each way to hand `step` layers, or as many as it has, from one card to another."""
    for giver, taker in permutations(range(len(bounds) - 1), 2):
        if count := min(step, bounds[giver + 1] - bounds[giver]):
            low, high = sorted((giver, taker))
            shift = count if taker < giver else -count
            yield tuple(b + shift if low < i <= high else b for i, b in enumerate(bounds))
