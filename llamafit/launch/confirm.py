"""Finds the best plan whose own flags the server has sized.

Each probe starts the server, so there are few of them, and a plan that is confirmed is never given
up for one that is not.

1. Solve from what is known, and probe that plan.
2. If the server ran another graph than planned, correct the inputs and start again.
3. Replace the computed sizes by the measured ones. If the plan still fits, keep it.
4. Solve again with the corrections. Probe the result only if it is clearly better.
"""

import logging
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.hardware.machine import WIDE_MARGIN_BYTES
from llamafit.launch import probing
from llamafit.launch.job import Job
from llamafit.llamacpp.probe import RefusedError
from llamafit.llamacpp.probe_result import ProbeError, ProbeResult
from llamafit.memory.configuration import ProbeCorrection
from llamafit.model import ollama
from llamafit.planner.choices import mtp_token_counts
from llamafit.planner.correction import correct_sizes, growth_probes, probed_cpu_types
from llamafit.planner.decisions import solve
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.score import score
from llamafit.units import GIB, format_size

_MOST_PLANS = 6  # to probe in the search for one that fits
_MOST_PLANS_AFTER_A_FIT = 3
# Once a plan is confirmed, probe another only if it is this much better.
_BETTER_SCORE, _LONGER_CONTEXT = 1.02, 1.05
# A refused plan with more context is not probed: even a probe allocates a record for each cell.
_MAX_REFUSED_CONTEXT = 1 << 20

log = logging.getLogger(__name__)


def confirm_plan(job: Job, inputs: PlanInputs, limits: SearchLimits = NO_LIMITS) -> Plan:
    """Return the best plan, confirmed by the probe if possible, or else estimated from the header.

    Raises InputError if the server refuses the model or a flag, unless --force was given."""
    is_described = job.options.pretend or not job.found.server
    if not job.build.can_probe and (job.found.described or not is_described):
        why = "This llama-server is too old to confirm the sizes. Update it."
        return estimate_plan(inputs, limits, why)
    if is_described or job.options.no_probe:
        return estimate_plan(inputs, limits)
    if not inputs.path:
        why = "llama-server can confirm the sizes only after the download."
        return estimate_plan(inputs, limits, why)
    if full := _full_gpu_in_plan(inputs):
        why = f"llama-server cannot confirm the sizes while {full} is full."
        return replace(estimate_plan(inputs, limits), warnings=(why,))
    try:
        return _probe_on_used_devices(job, inputs, limits)
    except RefusedError as error:
        if limits.may_choose_mtp and mtp_token_counts(inputs):
            log.debug("probe: refused; planning again without MTP")
            return confirm_plan(job, replace(inputs, allows_mtp=False), limits)
        if job.options.force:
            return estimate_plan(inputs, limits, f"Starting though {error}")
        if ollama.is_blob(inputs.path):
            raise InputError(f"{error} {ollama.MAY_BE_OWN_FORMAT}") from None
        raise


def estimate_plan(inputs: PlanInputs, limits: SearchLimits = NO_LIMITS, why: str = "") -> Plan:
    """Return a plan from the header alone. `why` says why there was no probe, if one was wanted."""
    sentences = [why] if why else []
    if inputs.model.traits.needs_probe:
        sentences.append(f"{_no_rules(inputs)} It errs on the large side.")
    if not sentences:
        return solve(inputs, limits)
    if not inputs.machine.margin_given:
        inputs = replace(inputs, machine=inputs.machine.widen_margins(WIDE_MARGIN_BYTES))
        sentences.append(f"The margin is widened to up to {format_size(WIDE_MARGIN_BYTES)}.")
    return solve(inputs, limits).add_warning(" ".join(sentences))


def _full_gpu_in_plan(inputs: PlanInputs) -> str | None:
    """Name a GPU that is too full to open now, but that --alone or --vram lets the plan use."""
    full = (device for device in inputs.machine.devices if not device.can_open)
    return next((device.name for device in full if device.free_bytes > GIB), None)


def _probe_on_used_devices(job: Job, inputs: PlanInputs, limits: SearchLimits) -> Plan:
    """Confirm a plan, and plan again if the server uses fewer GPUs than expected."""
    machine = probing.probe_device_kinds(job, inputs)
    if machine is not inputs.machine:  # new inputs would miss the cached search
        inputs = replace(inputs, machine=machine)
    try:
        return probe_until_settled(job, inputs, limits)
    except probing.OtherDevicesError as error:
        log.debug("devices: the server uses only %s; planning again", ", ".join(sorted(error.used)))
        # The new plan names its devices, so this cannot happen twice.
        machine = probing.adopt_server_devices(job, machine, error.used)
        return probe_until_settled(job, replace(inputs, machine=machine), limits)


def probe_until_settled(job: Job, inputs: PlanInputs, limits: SearchLimits = NO_LIMITS) -> Plan:
    """Run the steps above. If no probe confirms a plan, return an estimate with a warning."""
    plan, best = solve(inputs, limits), None
    for probe_count in range(1, _MOST_PLANS + 1):
        if not plan.fits and plan.context > _MAX_REFUSED_CONTEXT:
            return plan
        try:
            result = probing.probe_plan(job, plan)  # step 1
            if revised := _revised_inputs(inputs, plan, result):  # step 2
                inputs = revised
                plan = solve(inputs, limits)
                continue
            growth = [probing.probe_plan(job, other) for other in growth_probes(plan, result)]
        except ProbeError as error:
            why = f"The probe {str(error).rstrip('.')}."
            return best or estimate_plan(plan.inputs, limits, why)
        checked = _warn_if_unknown(correct_sizes(plan, result, growth))  # step 3
        log.debug("probe: with these sizes the plan %s", "fits" if checked.fits else "does not fit")
        if checked.fits:
            best = checked
        if best and probe_count >= _MOST_PLANS_AFTER_A_FIT:
            return best
        plan = solve(_use_largest_measurements(checked.inputs), limits)  # step 4
        if best and not (plan.fits and _is_better(plan, best)):
            return best
        if not plan.fits:
            is_same = (plan.candidate, plan.placement) == (checked.candidate, checked.placement)
            return checked if is_same else _warn_if_unknown(plan)
    why = f"{_MOST_PLANS} probes did not settle on a plan."
    return best or estimate_plan(plan.inputs, limits, why)


def _revised_inputs(inputs: PlanInputs, plan: Plan, result: ProbeResult) -> PlanInputs | None:
    """Return the inputs to start again with, if the server ran another graph than the plan's."""
    revised = inputs
    if result.layer_count and result.layer_count != inputs.model.layer_count:
        revised = replace(revised, model=inputs.model.set_layer_count(result.layer_count))
    if plan.candidate.flash and not result.flash:
        revised = replace(revised, correction=ProbeCorrection(flash=False))
    if revised is inputs and (types := probed_cpu_types(plan, result)) is not None:
        revised = replace(inputs, build=replace(inputs.build, types_without_kernel=types))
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
    warning = f"{_no_rules(plan.inputs)} The plan rests on what llama-server reports."
    return plan.add_warning(warning)


def _no_rules(inputs: PlanInputs) -> str:
    architecture = inputs.model.architecture
    return f"llamafit has no rules for the caches of the architecture {architecture}."
