"""Gives a plan the placement that the server's own --fit would make, as in common/fit.cpp.

--fit can do less than llamafit's flags. It splits a model that fits by the GPUs' free memory,
always as a pipeline. Of one that does not fit, it moves experts and then whole layers to RAM.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from llamafit.memory.placement import Placement, bytes_at
from llamafit.multi.pools import SharedPools
from llamafit.multi.shares import PoolSizes
from llamafit.planner import choices
from llamafit.planner.decisions import add_decisions
from llamafit.planner.evaluate import evaluation_of, plan_placement
from llamafit.planner.inputs import Candidate
from llamafit.planner.layer_split import split_boundaries
from llamafit.planner.pipeline import can_pipeline
from llamafit.planner.plan import Plan
from llamafit.planner.search import largest_accepted


def split_by_free_memory(plan: Plan, free_sizes: Sequence[int]) -> Plan:
    """For a fully offloaded plan: the split that the server makes without --tensor-split."""
    bounds = split_boundaries(free_sizes, len(free_sizes), 0, plan.config.layer_count)
    counts = tuple(end - start for start, end in pairwise(bounds))
    return _plan_again(plan, _as_pipeline(plan)._replace(counts=counts), plan.candidate)


def make_room_for_pipeline(plan: Plan, pools: SharedPools, room: PoolSizes) -> Plan | None:
    """Return the same split as a pipeline, whose buffers an automatic context makes room for."""
    contexts = [plan.context]
    if not choices.given_context(plan.inputs):
        step = choices.CONTEXT_STEP * plan.config.cache.streams
        contexts += range(plan.context - step, choices.minimum_context(plan.inputs) - 1, -step)
    found = largest_accepted(
        contexts[::-1],
        lambda context: _plan_again(
            plan, _as_pipeline(plan), plan.candidate._replace(context=context)
        ),
        lambda pipelined: pools.fits_within(pipelined, room),
    )
    return found[1] if found else None


def move_whole_layers(plan: Plan) -> Plan:
    """For a plan with weights in RAM: whole layers go there in place of its dense tensors.

    The GPUs are filled from the last to the first, each with no more than the plan gave it."""
    if all(tensor.expert for tensor in plan.placement.moved):
        return plan
    devices, layer_count = plan.placement.devices, plan.config.layer_count
    account = evaluation_of(plan.inputs, plan.candidate).account

    def placement_of(counts: list[int]) -> Placement:
        first = layer_count - sum(counts)
        experts = tuple(tensor for tensor in plan.config.layout.experts if tensor.layer >= first)
        return Placement(devices, tuple(counts), first, experts)

    counts = [0] * len(devices)
    for index, device in reversed(list(enumerate(devices))):
        room_bytes = bytes_at(plan.usage, device.name)
        counts[index] = layer_count - sum(counts)
        while counts[index]:
            if bytes_at(account.usage(placement_of(counts)), device.name) <= room_bytes:
                break
            counts[index] -= 1
    return _plan_again(plan, placement_of(counts), plan.candidate)


def _as_pipeline(plan: Plan) -> Placement:
    return plan.placement._replace(pipelined=can_pipeline(plan.inputs, plan.placement))


def _plan_again(plan: Plan, placement: Placement, candidate: Candidate) -> Plan:
    if (placement, candidate) == (plan.placement, plan.candidate):
        return plan
    evaluation = evaluation_of(plan.inputs, candidate)
    return add_decisions(replace(plan_placement(evaluation, placement), warnings=plan.warnings))
