"""Chooses the context, the cache type, the slots and the rest. The rules: docs/planning.md."""

from collections.abc import Iterator
from typing import NamedTuple

from llamafit.planner import choices
from llamafit.planner.automatic_context import largest, with_longest_context
from llamafit.planner.choices import CONTEXT_STEP, WORTH_IT
from llamafit.planner.decide import with_decisions
from llamafit.planner.evaluate import evaluate, evaluate_anyway
from llamafit.planner.inputs import Candidate, PlanInputs
from llamafit.planner.pipeline import with_balanced_pipeline
from llamafit.planner.plan import Plan, best_served
from llamafit.planner.prompt_speed import with_best_ubatch, with_pinning


class Concession(NamedTuple):
    """What is given up only to avoid a refusal."""

    may_quantize: bool = False  # q8_0 even for a model that suffers from it
    short_context: bool = False
    paging: bool = False
    ubatch: int | None = None  # below the usual one


def solve(inputs: PlanInputs) -> Plan:
    """The best plan that fits, or else the one that comes nearest, with its decisions."""
    plan = best_fitting(inputs)
    return with_decisions(with_balanced_pipeline(plan) if plan else _nearest(inputs))


def best_fitting(inputs: PlanInputs) -> Plan | None:
    """For comparing plans: it leaves out their decisions, and the last gain of a pipeline."""
    context = choices.pinned_context(inputs)
    for concession in _concessions(inputs):
        if context:
            plan = _choose(inputs, context, concession)
        else:
            plan = _choose_context(inputs, concession)
        if plan:
            return with_pinning(plan)
    return None


def _concessions(inputs: PlanInputs) -> Iterator[Concession]:
    """Each gives up one thing more than the one before."""
    request, model, machine = inputs.request, inputs.model, inputs.machine
    concession = Concession(may_quantize=not model.traits.needs_f16)
    yield concession
    if not concession.may_quantize:
        yield (concession := concession._replace(may_quantize=True))
    if not choices.pinned_context(inputs) and not request.cache.least_context:
        yield (concession := concession._replace(short_context=True))
    if model.experts and not machine.ram_given and not machine.has_unified_memory:
        yield (concession := concession._replace(paging=True))
    for ubatch in choices.smaller_ubatches(inputs):
        yield concession._replace(ubatch=ubatch)


def _groups(inputs: PlanInputs, context: int, concession: Concession) -> Iterator[list[Candidate]]:
    """The candidates to try, the most preferred first. A group differs only in its slots."""
    base = Candidate(
        context=context,
        shared_cache=choices.shares_cache(inputs),
        ubatch=concession.ubatch or choices.first_ubatch(inputs, context),
        flash=choices.uses_flash(inputs),
        paging=concession.paging,
    )
    for on_host in choices.projector_on_host(inputs):
        for type_k, type_v, draft_type in choices.cache_types(inputs, concession.may_quantize):
            group = base._replace(
                projector_on_host=on_host, type_k=type_k, type_v=type_v, draft_type=draft_type
            )
            yield [group._replace(slots=slots) for slots in choices.slot_counts(inputs)]


def _choose(
    inputs: PlanInputs, context: int, concession: Concession, whole: bool = False
) -> Plan | None:
    """The most preferred plan that no other beats by enough to be worth what it gives up."""
    groups: list[list[Plan]] = []
    for candidates in _groups(inputs, context, concession):
        groups.append(_plans_of_group(inputs, candidates, whole))
        if any(_needs_nothing_more(plan) for plan in groups[-1]):
            break  # giving up more would bring nothing back onto a GPU
    best_cost = min((plan.cost for group in groups for plan in group), default=0)
    for group in groups:
        if fast_enough := [plan for plan in group if plan.cost <= best_cost * WORTH_IT]:
            return best_served(fast_enough)
    return None


def _needs_nothing_more(plan: Plan) -> bool:
    has_small_ubatch = plan.candidate.ubatch < choices.first_ubatch(plan.inputs, plan.context)
    return plan.whole and not plan.paged_bytes and not has_small_ubatch


def _plans_of_group(inputs: PlanInputs, candidates: list[Candidate], whole: bool) -> list[Plan]:
    """Those worth choosing from, the most slots first, each with its best micro-batch."""
    *others, with_fewest = candidates
    fewest = evaluate(inputs, with_fewest, whole)
    if not fewest or not fewest.fits:
        return []
    # Slots hardly change which micro-batch is best, so that is searched for once. An automatic
    # context has the first claim on the room beside a model that is whole.
    if not (whole and fewest.is_all_in_one_place):
        fewest = with_best_ubatch(fewest, whole)
    plans = []
    for candidate in others:
        # A slot that nobody asked for is not worth the first weight that leaves the GPUs.
        plan = evaluate(inputs, fewest.candidate._replace(slots=candidate.slots), fewest.whole)
        if plan and plan.fits:
            plans.append(plan)
            if all(plan.cache_grade) and plan.cost <= fewest.cost * WORTH_IT:
                break
    return [*plans, fewest]


def _choose_context(inputs: PlanInputs, concession: Concession) -> Plan | None:
    useful = choices.useful_context(inputs)
    base = _choose(inputs, useful, concession, whole=True) or _choose(inputs, useful, concession)
    if base:
        plan = with_longest_context(base)
        return with_best_ubatch(plan, whole=True) if base.is_all_in_one_place else plan
    if concession.short_context:
        shorter = range(CONTEXT_STEP, useful, CONTEXT_STEP)
        return largest(shorter, lambda context: _choose(inputs, context, concession))
    return None


def _nearest(inputs: PlanInputs) -> Plan:
    context = choices.pinned_context(inputs) or choices.useful_context(inputs)
    groups = _groups(inputs, context, Concession(may_quantize=True))
    plans = (evaluate_anyway(inputs, candidate) for group in groups for candidate in group)
    return min(plans, key=lambda plan: sum(pool.short_bytes for pool in plan.shortfalls))
