"""Has a probe check the plan, and solves again where the two disagree."""

from collections.abc import Callable
from dataclasses import replace

from llamafit.core.machine import WIDE_MARGIN_BYTES
from llamafit.core.probe_result import ProbeError, ProbeResult
from llamafit.core.units import format_size
from llamafit.memory.configuration import ProbeCorrection
from llamafit.planner.correction import corrected
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.policy import solve

MOST_RUNS = 3
# A plan that holds is only given up, at the price of another run, for one this much better.
_FASTER, _LONGER = 1.02, 1.05
_LARGEST_HOPELESS_CONTEXT = 1 << 20  # even a probe allocates a record for each cell


def confirmed(inputs: PlanInputs, measure: Callable[[Plan], ProbeResult]) -> Plan:
    plan, held = solve(inputs), None
    for _ in range(MOST_RUNS):
        if not plan.fits and plan.candidate.context > _LARGEST_HOPELESS_CONTEXT:
            return plan
        try:
            measurement = measure(plan)
        except ProbeError as error:
            return held or unconfirmed(plan.inputs, f"The probe {error}".rstrip(".") + ".")
        if plan.candidate.flash and not measurement.flash:
            plan = solve(replace(inputs, correction=ProbeCorrection(flash=False)))
            continue
        checked = _noted(corrected(plan, measurement))
        held = checked if checked.fits else held
        plan = solve(checked.inputs)
        if held and not (plan.fits and _is_better(plan, held)):
            return held
        if not plan.fits:
            same = (plan.candidate, plan.placement) == (checked.candidate, checked.placement)
            return checked if same else _noted(plan)
    return held or unconfirmed(plan.inputs, f"{MOST_RUNS} probes did not settle on a plan.")


def _is_better(plan: Plan, held: Plan) -> bool:
    ratio = plan.candidate.context / held.candidate.context
    other_policy = plan.candidate._replace(context=0) != held.candidate._replace(context=0)
    return (
        other_policy
        or max(ratio, 1 / ratio) > _LONGER
        or plan.speed.turn_seconds * _FASTER < held.speed.turn_seconds
    )


def _noted(plan: Plan) -> Plan:
    if not plan.inputs.model.traits.needs_probe:
        return plan
    return replace(plan, notes=(f"{_unknown(plan.inputs)} The plan rests on the probe.",))


def _unknown(inputs: PlanInputs) -> str:
    return f"llamafit has no rules for the caches of the architecture {inputs.model.architecture}."


def unconfirmed(inputs: PlanInputs, why: str = "") -> Plan:
    """A plan from the header alone. `why`: the reason that a wanted probe was not had."""
    doubts = [why] if why else []
    if inputs.model.traits.needs_probe:
        doubts.append(f"{_unknown(inputs)} With no probe, it errs on the large side.")
    if doubts and not inputs.machine.margin_given:
        inputs = replace(inputs, machine=inputs.machine.with_margin(WIDE_MARGIN_BYTES))
        doubts.append(f"The margin is widened to up to {format_size(WIDE_MARGIN_BYTES)}.")
    return replace(solve(inputs), notes=(" ".join(doubts),) if doubts else ())
