"""Grows a plan's context as far as costs it little, and settles the slots that nobody asked for."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from llamafit.core.units import round_up
from llamafit.planner import choices
from llamafit.planner.choices import CONTEXT_STEP, WORTH_IT
from llamafit.planner.evaluate import evaluate
from llamafit.planner.inputs import Candidate
from llamafit.planner.plan import Plan, best_served
from llamafit.speed.timer import TurnTimer

_KEPT_CONTEXT_SHARE = 0.9  # of what one slot could have, whatever the further slots


def with_longest_context(base: Plan) -> Plan:
    """`base` is the best plan at the shortest useful context."""
    slot_counts = [n for n in choices.slot_counts(base.inputs) if n <= base.candidate.slots]
    top = choices.largest_context(base.inputs)
    if (plan := _if_cheap(base, base.candidate, top)) and all(plan.cache_grade):
        return plan
    # Step 1: the longest context, with the fewest slots.
    fewest = _with_slots(base, slot_counts[-1])
    longest = _grown(fewest, fewest.candidate, fewest.context) or fewest
    # Step 2: a draft's cache in q8_0 changes no answer, and is taken for a tenth more.
    if fewest.candidate.draft_type == "f16" and choices.can_quantize_draft(base.inputs):
        quantized = fewest.candidate._replace(draft_type="q8_0")
        longest = _grown(fewest, quantized, int(longest.context * WORTH_IT)) or longest
    # Step 3: as many slots as keep nine tenths of that context.
    least = max(int(longest.context * _KEPT_CONTEXT_SHARE), base.context)

    def plans() -> Iterator[Plan]:
        for slots in slot_counts[:-1]:
            if plan := _grown(fewest, longest.candidate._replace(slots=slots), least):
                yield plan
            elif slots == base.candidate.slots and least == base.context:
                yield base
        yield longest

    return best_served(plans())


def _with_slots(base: Plan, slots: int) -> Plan:
    if slots == base.candidate.slots:
        return base
    plan = evaluate(base.inputs, base.candidate._replace(slots=slots), base.whole)
    return plan if plan and plan.fits else base


def _grown(base: Plan, candidate: Candidate, least: int) -> Plan | None:
    """The candidate at the longest context from `least` on that costs little against `base`."""
    top = choices.largest_context(base.inputs)
    if least > top:
        return None
    contexts = range(round_up(least, CONTEXT_STEP), top, CONTEXT_STEP)
    return _if_cheap(base, candidate, top) or largest(
        contexts, lambda context: _if_cheap(base, candidate, context)
    )


def _if_cheap(base: Plan, candidate: Candidate, context: int) -> Plan | None:
    candidate = candidate._replace(context=context, leaves_cards_open=True)
    plan = evaluate(base.inputs, choices.with_input_ubatch(base.inputs, candidate), base.whole)
    if not plan or not plan.fits or not _leaves_ram(plan, base):
        return None
    if base.whole and not base.paged_bytes:
        return plan
    base_seconds = base.speed.turn_seconds
    if plan.turn != base.turn:  # the short context could not hold the whole turn
        timer = TurnTimer(plan.config, plan.turn)
        base_seconds = timer.estimate(base.placement, base.paged_share).turn_seconds
    return plan if plan.speed.turn_seconds <= base_seconds * WORTH_IT else None


def _leaves_ram(plan: Plan, base: Plan) -> bool:
    """A cache in RAM takes at most half of what the weights leave, and never fills it."""
    if not plan.host.bytes_of("kv"):
        return True
    left_bytes = plan.host.available_bytes - plan.host.bytes_of("weights")
    context_bytes = plan.host.bytes_of("kv", "compute", "scratch")
    keeps_caches = plan.cache_grade.essentials >= base.cache_grade.essentials
    # On older builds even the smallest prompt cache grows with the context.
    may_fill = plan.inputs.machine.ram_given or plan.inputs.host_cache_bytes is not None
    least_spare_bytes = 0 if may_fill else min(left_bytes // 5, base.host.spare_bytes)
    leaves_spare = plan.host.spare_bytes >= least_spare_bytes
    return context_bytes <= left_bytes // 2 and keeps_caches and leaves_spare


def largest(contexts: range, plan_for: Callable[[int], Plan | None]) -> Plan | None:
    """The plan of the largest of these contexts that has one."""
    found = []

    def has_none(context: int) -> bool:
        found.append(plan := plan_for(context))
        return plan is None

    if contexts and not has_none(contexts[0]):
        bisect_left(contexts, True, lo=1, key=has_none)
    return next((plan for plan in reversed(found) if plan), None)
