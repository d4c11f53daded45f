"""What a probe shows about the build. That outranks its number and its help."""

from dataclasses import replace
from typing import Any

from llamafit.core.probe_result import ProbeResult
from llamafit.core.units import MIB
from llamafit.memory.account import MemoryAccount
from llamafit.memory.compute import f16_cache_copy_bytes
from llamafit.memory.configuration import ProbeCorrection
from llamafit.planner.plan import Plan

_TELLING_BYTES = 64 * MIB  # a smaller difference may be the allocator's doing


def with_probed_capabilities(plan: Plan, result: ProbeResult) -> Plan:
    """Only the inputs and the configuration change: the caller adds the plan up again."""
    plan = _with(plan, **result.capabilities)
    on_cuda = [d.name for d in plan.placement.devices if d.traits.has_cuda_kernels]
    if on_cuda and (reserves := _reserves_f16_copy(plan, result, on_cuda)) is not None:
        plan = _with(plan, reserves_f16_cache_copy=reserves)
    if plan.config.outputs.embeddings and plan.config.layout.output:
        logits_bytes = 4 * plan.config.model.vocabulary * plan.config.ubatch
        if max(row.compute_bytes for row in result.rows.values()) + MIB < logits_bytes:
            plan = _with(plan, pooling_skips_logits=True)
    return plan


def _with(plan: Plan, **capabilities: Any) -> Plan:
    build = replace(plan.inputs.build, **capabilities)
    inputs, config = replace(plan.inputs, build=build), replace(plan.config, build=build)
    return replace(plan, inputs=inputs, config=config)


def _reserves_f16_copy(plan: Plan, result: ProbeResult, places: list[str]) -> bool | None:
    """Whether the compute buffers hold the f16 copy of a quantized cache. None: it is not clear."""
    measured = max(result.rows[p].compute_bytes if p in result.rows else 0 for p in places)
    if not measured or not plan.config.cache.offload or plan.config.model.traits.needs_probe:
        return None
    if measured + _TELLING_BYTES < f16_cache_copy_bytes(plan.config):
        return False

    def computed_bytes(reserves: bool) -> int:
        config = _with(plan, reserves_f16_cache_copy=reserves).config
        config = replace(config, correction=ProbeCorrection(flash=config.correction.flash))
        tally = MemoryAccount(config).tally(plan.placement)
        return max(tally[place, "compute"] for place in places)

    # Earlier builds have other large things in that buffer, which could pass for the copy.
    if plan.config.build.reserves_only_sampled_logits:
        without, with_copy = computed_bytes(False), computed_bytes(True)
        if abs(measured - with_copy) + _TELLING_BYTES < measured - without:
            return True
    return None
