"""Confirms a plan with the probe, and solves again if the two disagree.

The goal is the best plan whose own flags the server has sized. Each probe starts the server, so
there are few of them, and a plan that is confirmed is never given up for one that is not.

1. Solve from what is known, and probe that plan.
2. If the server ran another graph than planned, correct the inputs and start again.
3. Replace the computed sizes by the measured ones. If the plan still fits, keep it.
4. Solve again with the corrections. Probe the result only if it is clearly better.
"""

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

MOST_PLANS = 6  # to probe in the search for one that fits
_MOST_PLANS_AFTER_A_FIT = 3
# Once a plan is confirmed, probe another only if it is this much better.
_BETTER_SCORE, _LONGER_CONTEXT = 1.02, 1.05
# A refused plan with more context is not probed: even a probe allocates a record for each cell.
_MAX_REFUSED_CONTEXT = 1 << 20

log = logging.getLogger(__name__)


def confirmed(inputs: PlanInputs, measure: Measure) -> Plan:
    """The best plan that a probe confirms, or else an unconfirmed one with a warning."""
    plan, best = solve(inputs), None
    for probed in range(1, MOST_PLANS + 1):
        if not plan.fits and plan.candidate.context > _MAX_REFUSED_CONTEXT:
            return plan
        try:
            result = measure(plan)
            if revised := _revised_inputs(inputs, plan, result):
                inputs = revised
                plan = solve(inputs)
                continue
            checked = _warn_if_unknown(corrected(plan, result, measure))
        except ProbeError as error:
            return best or unconfirmed(
                plan.inputs, Advice(Warn.PROBE_FAILED, error=str(error).rstrip("."))
            )
        log.debug("probe: with these sizes the plan %s", "fits" if checked.fits else "does not fit")
        best = checked if checked.fits else best
        if best and probed >= _MOST_PLANS_AFTER_A_FIT:
            return best
        plan = solve(_use_largest_measurements(checked.inputs))
        if best and not (plan.fits and _is_better(plan, best)):
            return best
        if not plan.fits:
            same = (plan.candidate, plan.placement) == (checked.candidate, checked.placement)
            return checked if same else _warn_if_unknown(plan)
    return best or unconfirmed(plan.inputs, Advice(Warn.PROBES_DID_NOT_SETTLE, count=MOST_PLANS))


def _revised_inputs(inputs: PlanInputs, plan: Plan, result: ProbeResult) -> PlanInputs | None:
    """The inputs to start again with, if the server ran another graph than the plan's."""
    revised = inputs
    if result.layer_count and result.layer_count != inputs.model.layer_count:
        revised = replace(revised, model=inputs.model.set_layer_count(result.layer_count))
    if plan.candidate.flash and not result.flash:
        revised = replace(revised, correction=ProbeCorrection(flash=False))
    return None if revised is inputs else revised


def _use_largest_measurements(inputs: PlanInputs) -> PlanInputs:
    """Use the largest measurement, so that the search cannot oscillate between two splits."""
    graphs = sorted(inputs.correction.graphs, key=lambda graph: graph.residual_bytes)
    return replace(inputs, correction=replace(inputs.correction, graphs=tuple(graphs)))


def _is_better(plan: Plan, best: Plan) -> bool:
    gain = score(best).total / score(plan).total
    return gain > _BETTER_SCORE or (gain > 1 and plan.context > best.context * _LONGER_CONTEXT)


def _warn_if_unknown(plan: Plan) -> Plan:
    if not plan.inputs.model.traits.needs_probe:
        return plan
    return replace(plan, warnings=(_unknown_architecture(plan.inputs, probed=True),))


def _unknown_architecture(inputs: PlanInputs, probed: bool) -> Advice:
    return Advice(Warn.UNKNOWN_ARCHITECTURE, architecture=inputs.model.architecture, probed=probed)


def unconfirmed(inputs: PlanInputs, why: Advice | None = None) -> Plan:
    """A plan from the header alone. `why` says why there was no probe, if one was wanted."""
    parts = [why] if why else []
    if inputs.model.traits.needs_probe:
        parts.append(_unknown_architecture(inputs, probed=False))
    if parts and not inputs.machine.margin_given:
        inputs = replace(inputs, machine=inputs.machine.widen_margins(WIDE_MARGIN_BYTES))
        parts.append(Advice(Warn.WIDER_MARGIN, margin_bytes=WIDE_MARGIN_BYTES))
    return replace(
        solve(inputs), warnings=(Advice(Warn.UNCONFIRMED, parts=parts),) if parts else ()
    )
