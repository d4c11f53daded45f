"""Learns from a probe what the header did not tell."""

from dataclasses import replace

from llamafit.core.machine import HOST
from llamafit.core.probe_result import ProbeResult
from llamafit.core.units import MIB
from llamafit.memory.account import MemoryAccount
from llamafit.memory.caches import size_caches
from llamafit.memory.configuration import Configuration, ProbeCorrection
from llamafit.planner.decide import with_decisions
from llamafit.planner.evaluate import complete, evaluation_of
from llamafit.planner.evidence import with_probed_capabilities
from llamafit.planner.plan import Plan

_AGREES = 0.02  # of the cache; within this the computed shape of it is taken to be right


def corrected(plan: Plan, result: ProbeResult) -> Plan:
    """The same flags, with the measured figures in place of ours and the host's caches redone."""
    plan = with_probed_capabilities(plan, result)
    config = replace(plan.config, correction=ProbeCorrection(flash=plan.config.correction.flash))
    correction = _cache_shape(config, result)
    # The probe never maps the file, which decides whether a tied embedding is counted twice.
    unmapped = config.host_weights._replace(mmap=False, load_mode=None)
    as_probed = replace(config, correction=correction, host_weights=unmapped)
    # The table shows -sm row as a split by layer, and -sm tensor is probed as one.
    by_layer = plan.placement._replace(shares=())
    tally = MemoryAccount(as_probed).tally(by_layer)
    is_exact = config.split_mode != "tensor"

    residuals = {}
    for place, row in result.rows.items():
        compute = row.compute_bytes
        if place == HOST and config.machine.blas and not plan.placement.devices:
            compute //= 2  # the BLAS backend shares the CPU's buffer, and reports it again
        cache_kind = "kv" if tally[place, "kv"] or not tally[place, "recurrent"] else "recurrent"
        for kind, ours, theirs in (
            ("weights", tally[place, "weights"], row.model_bytes),
            (cache_kind, tally[place, "kv"] + tally[place, "recurrent"], row.context_bytes),
            ("compute", tally[place, "compute"], compute),
        ):
            if ours < theirs or (is_exact and ours >= theirs + MIB):
                residuals[place, kind] = theirs + MIB - 1 - ours
    inputs = replace(plan.inputs, correction=replace(correction, residuals=residuals))
    checked = complete(evaluation_of(inputs, plan.candidate), plan.placement)
    return with_decisions(replace(checked, measured=is_exact))


def _cache_shape(config: Configuration, result: ProbeResult) -> ProbeCorrection:
    """Split the measured cache into a part that grows with the context and one that does not."""
    caches = size_caches(config)
    ours = caches.kv_before[-1] + caches.recurrent_before[-1]
    theirs = sum(row.context_bytes for row in result.rows.values())
    theirs -= config.host_weights.expert_cache_mib * MIB
    rounding = len(result.rows) * MIB
    if abs(theirs - ours) <= ours * _AGREES + rounding and not config.model.traits.needs_probe:
        return config.correction
    plain = result.plain_cache_bytes or 0
    # Whatever is not the plain cache may be in a checkpoint, so that bounds one from above.
    state_bytes = theirs - plain + rounding if theirs - plain > 0 else 0
    stateless = replace(config, correction=replace(config.correction, state_bytes=0))
    ours_plain = size_caches(stateless).kv_before[-1]
    return replace(config.correction, kv_scale=plain / (ours_plain or 1), state_bytes=state_bytes)
