"""Chooses the context, the cache type, the slots and the rest. The rules: docs/planning.md."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from llamafit.planner import choices
from llamafit.planner.choices import CONTEXT_STEP
from llamafit.planner.decide import with_decisions
from llamafit.planner.evaluate import evaluate, evaluate_anyway
from llamafit.planner.inputs import Candidate, PlanInputs
from llamafit.planner.plan import Plan

WORTH_IT = 1.1  # how much faster a plan must be to justify giving something up


class Concession(NamedTuple):
    """What is given up only to avoid a refusal."""

    may_quantize: bool = False  # q8_0 even for a model that suffers from it
    short_context: bool = False
    paging: bool = False
    ubatch: int = 512


def solve(inputs: PlanInputs) -> Plan:
    """The best plan that fits, or else the one that comes nearest, with its decisions."""
    return with_decisions(best_fitting(inputs) or _nearest(inputs))


def best_fitting(inputs: PlanInputs) -> Plan | None:
    """For comparing plans: it leaves their decisions out."""
    context = choices.pinned_context(inputs)
    for concession in _concessions(inputs):
        if context:
            plan = _choose(inputs, context, concession)
        else:
            plan = _choose_context(inputs, concession)
        if plan:
            return plan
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
    # An embedding's input and an image have to fit in one micro-batch.
    needs_whole_input = request.outputs.embeddings or inputs.projector or not model.traits.cache
    if not request.batch.ubatch and not needs_whole_input:
        yield concession._replace(ubatch=256)
        yield concession._replace(ubatch=128)


def _groups(inputs: PlanInputs, context: int, concession: Concession) -> Iterator[list[Candidate]]:
    """The candidates to try, the most preferred first. A group differs only in its slots."""
    ubatch = min(inputs.request.batch.ubatch or concession.ubatch, choices.batch_size(inputs))
    base = Candidate(
        context=context,
        shared_cache=choices.shares_cache(inputs),
        ubatch=min(ubatch, context) if inputs.model.traits.cache else ubatch,
        flash=choices.uses_flash(inputs),
        paging=concession.paging,
    )
    for on_host in choices.projector_on_host(inputs):
        for type_k, type_v in choices.cache_types(inputs, concession.may_quantize):
            group = base._replace(projector_on_host=on_host, type_k=type_k, type_v=type_v)
            yield [group._replace(slots=slots) for slots in choices.slot_counts(inputs)]


def _best_served(plans: Iterable[Plan]) -> Plan:
    """The first with good caches, or else the first of those with the best."""
    seen = []
    for plan in plans:
        if all(plan.cache_grade):
            return plan
        seen.append(plan)
    return max(seen, key=lambda plan: plan.cache_grade)


def _choose(
    inputs: PlanInputs, context: int, concession: Concession, whole: bool = False
) -> Plan | None:
    """The most preferred plan that no other beats by enough to be worth what it gives up."""
    groups: list[list[Plan]] = []
    for candidates in _groups(inputs, context, concession):
        groups.append([])
        for candidate in candidates:
            if (plan := evaluate(inputs, candidate, whole)) and plan.fits:
                groups[-1].append(plan)
                if plan.whole and all(plan.cache_grade):
                    break
        if any(plan.whole and not plan.paged_bytes for plan in groups[-1]):
            break  # giving up more would bring nothing back onto a GPU
    best_s = min((plan.speed.turn_seconds for group in groups for plan in group), default=0)
    for group in groups:
        if fast_enough := [p for p in group if p.speed.turn_seconds <= best_s * WORTH_IT]:
            return _best_served(fast_enough)
    return None


def _choose_context(inputs: PlanInputs, concession: Concession) -> Plan | None:
    useful = choices.useful_context(inputs)
    base = _choose(inputs, useful, concession, whole=True) or _choose(inputs, useful, concession)
    if base:
        fewer = (slots for slots in choices.slot_counts(inputs) if slots <= base.candidate.slots)
        return _best_served(_grown(base, slots) for slots in fewer)
    if concession.short_context:
        shorter = range(CONTEXT_STEP, useful, CONTEXT_STEP)
        return largest(shorter, lambda context: _choose(inputs, context, concession))
    return None


def _grown(base: Plan, slots: int) -> Plan:
    """The base plan with the largest context that costs it little."""
    inputs, top = base.inputs, choices.largest_context(base.inputs)

    def with_context(context: int) -> Plan | None:
        plan = evaluate(inputs, base.candidate._replace(context=context, slots=slots), base.whole)
        if not plan or not plan.fits or not _leaves_room(plan, base):
            return None
        if base.whole and not base.paged_bytes:
            return plan
        return plan if plan.speed.turn_seconds <= base.speed.turn_seconds * WORTH_IT else None

    above = (base.candidate.context // CONTEXT_STEP + 1) * CONTEXT_STEP
    return with_context(top) or largest(range(above, top, CONTEXT_STEP), with_context) or base


def _leaves_room(plan: Plan, base: Plan) -> bool:
    """A cache in RAM takes at most half of what the weights leave, and not the caches' share."""
    if not plan.host.bytes_of("kv"):
        return True
    left_bytes = plan.host.available_bytes - plan.host.bytes_of("weights")
    context_bytes = plan.host.bytes_of("kv", "compute", "scratch")
    keeps_caches = plan.cache_grade.essentials >= base.cache_grade.essentials
    return context_bytes <= left_bytes // 2 and keeps_caches


def largest(contexts: range, plan_for: Callable[[int], Plan | None]) -> Plan | None:
    """The plan of the largest of these contexts that has one."""
    found = []

    def has_none(context: int) -> bool:
        found.append(plan := plan_for(context))
        return plan is None

    if contexts and not has_none(contexts[0]):
        bisect_left(contexts, True, lo=1, key=has_none)
    return next((plan for plan in reversed(found) if plan), None)


def _nearest(inputs: PlanInputs) -> Plan:
    context = choices.pinned_context(inputs) or choices.useful_context(inputs)
    groups = _groups(inputs, context, Concession(may_quantize=True))
    plans = (evaluate_anyway(inputs, candidate) for group in groups for candidate in group)
    return min(plans, key=lambda plan: sum(pool.short_bytes for pool in plan.shortfalls))
