"""Has a probe check the plan, and solves again where the two disagree."""

import logging
from dataclasses import replace

from llamafit.advice import Advice, Warn
from llamafit.hardware.machine import WIDE_MARGIN_BYTES
from llamafit.llamacpp.probe_result import ProbeError, ProbeResult
from llamafit.memory.configuration import ProbeCorrection
from llamafit.planner.correction import Measure, corrected
from llamafit.planner.decisions import solve
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.score import score

MOST_PLANS = 6  # that are probed in the search for one that holds
_MOST_PLANS_ONCE_HELD = 3
# A plan that holds is only given up, at the price of another run, for one this much better.
_BETTER_SCORE, _LONGER_CONTEXT = 1.02, 1.05
_LARGEST_HOPELESS_CONTEXT = 1 << 20  # even a probe allocates a record for each cell

log = logging.getLogger(__name__)


def confirmed(inputs: PlanInputs, measure: Measure) -> Plan:
    """The best plan that a probe has confirmed, if any has."""
    plan, held = solve(inputs), None
    for probed in range(1, MOST_PLANS + 1):
        if not plan.fits and plan.candidate.context > _LARGEST_HOPELESS_CONTEXT:
            return plan
        try:
            result = measure(plan)
            if overturned := _overturned(inputs, plan, result):
                inputs = overturned
                plan = solve(inputs)
                continue
            checked = _noted(corrected(plan, result, measure))
        except ProbeError as error:
            return held or unconfirmed(
                plan.inputs, Advice(Warn.PROBE_FAILED, error=str(error).rstrip("."))
            )
        log.debug("probe: with these sizes the plan %s", "fits" if checked.fits else "does not fit")
        held = checked if checked.fits else held
        if held and probed >= _MOST_PLANS_ONCE_HELD:
            return held
        plan = solve(_at_their_worst(checked.inputs))
        if held and not (plan.fits and _is_better(plan, held)):
            return held
        if not plan.fits:
            same = (plan.candidate, plan.placement) == (checked.candidate, checked.placement)
            return checked if same else _noted(plan)
    return held or unconfirmed(plan.inputs, Advice(Warn.PROBES_DID_NOT_SETTLE, count=MOST_PLANS))


def _overturned(inputs: PlanInputs, plan: Plan, result: ProbeResult) -> PlanInputs | None:
    """The inputs to start again with, if the server ran another graph than the plan's."""
    overturned = inputs
    if result.layer_count and result.layer_count != inputs.model.layer_count:
        overturned = replace(overturned, model=inputs.model.set_layer_count(result.layer_count))
    if plan.candidate.flash and not result.flash:
        overturned = replace(overturned, correction=ProbeCorrection(flash=False))
    return None if overturned is inputs else overturned


def _at_their_worst(inputs: PlanInputs) -> PlanInputs:
    """Of probes with the same settings the largest counts, or two splits could take turns."""
    graphs = sorted(inputs.correction.graphs, key=lambda graph: graph.residual_bytes)
    return replace(inputs, correction=replace(inputs.correction, graphs=tuple(graphs)))


def _is_better(plan: Plan, held: Plan) -> bool:
    gain = score(held).total / score(plan).total
    return gain > _BETTER_SCORE or (gain > 1 and plan.context > held.context * _LONGER_CONTEXT)


def _noted(plan: Plan) -> Plan:
    if not plan.inputs.model.traits.needs_probe:
        return plan
    return replace(plan, warnings=(_unknown_architecture(plan.inputs, probed=True),))


def _unknown_architecture(inputs: PlanInputs, probed: bool) -> Advice:
    return Advice(Warn.UNKNOWN_ARCHITECTURE, architecture=inputs.model.architecture, probed=probed)


def unconfirmed(inputs: PlanInputs, why: Advice | None = None) -> Plan:
    """A plan from the header alone. `why`: the reason that a wanted probe was not had."""
    doubts = [why] if why else []
    if inputs.model.traits.needs_probe:
        doubts.append(_unknown_architecture(inputs, probed=False))
    if doubts and not inputs.machine.margin_given:
        inputs = replace(inputs, machine=inputs.machine.widen_margins(WIDE_MARGIN_BYTES))
        doubts.append(Advice(Warn.WIDER_MARGIN, margin_bytes=WIDE_MARGIN_BYTES))
    return replace(
        solve(inputs), warnings=(Advice(Warn.UNCONFIRMED, parts=doubts),) if doubts else ()
    )
