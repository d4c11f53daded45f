"""Corrects a plan's sizes, and what is assumed about the build, from the result of a probe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.probe_result import ProbeResult
from llamafit.llamacpp.settings import Settings
from llamafit.memory import expert_cache
from llamafit.memory.account import MemoryAccount
from llamafit.memory.caches import size_caches
from llamafit.memory.compute import f16_cache_copy_bytes, probed_graph
from llamafit.memory.configuration import Configuration, ProbeCorrection
from llamafit.memory.draft import can_be_probed
from llamafit.memory.placement import Placement
from llamafit.planner.decisions import add_decisions
from llamafit.planner.evaluate import evaluation_of, plan_placement
from llamafit.planner.plan import Decision, Plan
from llamafit.units import MIB

_TOLERANCE = 0.02  # a computed cache size within this share of the probe's is taken as right
_PAST_ANY_WINDOW = 65536  # cells; a window grows with the context until it is full

_MIN_DIFFERENCE_BYTES = 64 * MIB  # a smaller difference may be the allocator's doing
_ON_EVERY_GPU = {"F32", "F16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}
_DRAFT_ROUNDING_BYTES = 3 * MIB  # the probe rounds each of three figures down


def growth_probes(plan: Plan, result: ProbeResult) -> list[Plan]:
    """Return the further plans to probe: none if the formulas have the cache's size right.

    Otherwise they are a context and its double, which tell the growing cache from a fixed state."""
    plan = _apply_probed_capabilities(plan, result)
    correction = replace(plan.config.correction, residuals={}, graphs=())
    is_unknown = plan.config.model.traits.needs_probe and correction.state_bytes is None
    if not is_unknown and _cache_agrees(plan, correction, result):
        return []
    context = _growth_context(plan)
    return [_resized_for_probe(plan, context), _resized_for_probe(plan, 2 * context)]


def correct_sizes(plan: Plan, result: ProbeResult, growth: Sequence[ProbeResult]) -> Plan:
    """Return the same flags with the measured sizes, and with the caches in RAM sized again.

    `growth` has the result for each of `growth_probes`."""
    plan = _apply_probed_capabilities(plan, result)
    earlier = plan.config.correction
    if growth:
        cache_correction = _measure_cache_growth(plan, *growth)
    else:
        cache_correction = replace(earlier, residuals={}, graphs=())
    misplaced = _misplaced_bytes(plan, result)
    is_exact = plan.config.split_mode != "tensor" and not misplaced
    correction = _measure_residuals(plan, cache_correction, result, is_exact)
    correction = replace(
        correction,
        graphs=earlier.graphs + correction.graphs,
        draft_residuals=_draft_residuals(plan, result),
        projector_bytes={**earlier.projector_bytes, **_projector_bytes(plan, result)},
    )
    inputs = replace(plan.inputs, correction=correction)
    checked = plan_placement(evaluation_of(inputs, plan.candidate), plan.placement)
    return add_decisions(replace(checked, measured=is_exact, misplaced_bytes=misplaced))


def _draft_residuals(plan: Plan, result: ProbeResult) -> dict[str, int]:
    """Measured minus computed for the draft, by device. MTP's table repeats the model's weights."""
    is_downloaded = not plan.config.draft or plan.inputs.draft_path
    if not result.draft_rows or not can_be_probed(plan.config) or not is_downloaded:
        return {}
    residuals = {}
    for name, ours in MemoryAccount(plan.config).draft_buffer_bytes(plan.placement).items():
        weights, cache, compute = result.draft_rows.get(name, (0, 0, 0))
        theirs = cache + compute + (weights if plan.config.draft else 0)
        residuals[name] = theirs + _DRAFT_ROUNDING_BYTES - ours
    return residuals


def _projector_bytes(plan: Plan, result: ProbeResult) -> dict[str, int]:
    """The projector's figure for its own place. Beside a GPU, the host has only its input."""
    place = plan.config.projector.place if plan.config.projector else None
    return {at: size for at, size in result.projector_bytes.items() if at == place}


def probed_cpu_types(plan: Plan, result: ProbeResult) -> tuple[str, ...] | None:
    """The weight types that the GPUs lack, if other ones than planned explain the probe's table.

    With 4 GiB of TQ1_0 planned for a card and found in RAM, that type has no kernel there. Each
    round changes the one type that explains most. None if the weights lie as planned, or if
    no set of types explains where they lie."""
    types, misplaced = plan.config.cpu_types, _misplaced_bytes(plan, result)
    if not misplaced:
        return None
    while misplaced:
        others = [types ^ {name} for name in sorted(plan.config.model.weight_types - _ON_EVERY_GPU)]
        sizes = [_misplaced_bytes(_set_cpu_types(plan, other), result) for other in others]
        if min(sizes, default=misplaced) >= misplaced:
            return None
        misplaced = min(sizes)
        types = others[sizes.index(misplaced)]
    return tuple(sorted(types))


def _set_cpu_types(plan: Plan, types: frozenset[str]) -> Plan:
    plan = _set_capabilities(plan, types_without_kernel=tuple(types))
    movable = {*plan.config.layout.experts, *plan.config.layout.dense}
    moved = tuple(tensor for tensor in plan.placement.moved if tensor in movable)
    return replace(plan, placement=plan.placement._replace(moved=moved))


def _misplaced_bytes(plan: Plan, result: ProbeResult) -> int:
    """The bytes of weights that the probe has in another place than the plan. 0 if they are few."""
    usage = MemoryAccount(_as_probed(plan, ProbeCorrection())).usage(_by_layer(plan))
    places = result.rows.keys() | {place for place, kind in usage if kind == "weights"}
    differences = [
        _probed_weight_bytes(plan, result, place) - usage[place, "weights"] for place in places
    ]
    more = sum(size for size in differences if size > 0)
    less = -sum(size for size in differences if size < 0)
    least_bytes = max(plan.config.model.size_bytes * _TOLERANCE, len(places) * MIB)
    return min(more, less) if min(more, less) > least_bytes else 0


def _as_probed(plan: Plan, cache_correction: ProbeCorrection) -> Configuration:
    # The probe never maps the file, which decides whether a tied embedding is counted twice.
    unmapped = plan.config.settings.changed({Settings.mmap: False, Settings.load_mode: None})
    return replace(plan.config, correction=cache_correction, settings=unmapped)


def _by_layer(plan: Plan) -> Placement:
    """The table shows -sm row as a split by layer, and -sm tensor is probed as one."""
    return plan.placement._replace(shares=())


def _probed_weight_bytes(plan: Plan, result: ProbeResult, place: str) -> int:
    size = result.rows[place].model_bytes if place in result.rows else 0
    # The probe counts a table that stays on disk as if it were in RAM.
    return size - plan.config.layout.on_disk_bytes if place == HOST else size


def _measure_residuals(
    plan: Plan, cache_correction: ProbeCorrection, result: ProbeResult, is_exact: bool
) -> ProbeCorrection:
    """Measured minus computed, by place. A probe that is not exact can only raise a size."""
    config, by_layer = _as_probed(plan, cache_correction), _by_layer(plan)
    account = MemoryAccount(config)
    usage, roles = account.usage(by_layer), account.roles(by_layer)

    def residual(ours: int, theirs: int) -> int:
        """The probe rounds down to whole MiB."""
        if ours < theirs or (is_exact and ours >= theirs + MIB):
            return theirs + MIB - 1 - ours
        return 0

    residuals, graphs = {}, []
    for place, (_, cache, compute) in result.rows.items():
        weights = _probed_weight_bytes(plan, result, place)
        if place == HOST and config.machine.blas and not plan.placement.devices:
            compute //= 2  # the BLAS backend shares the CPU's buffer, and reports it again
        cache_kind = "kv" if usage[place, "kv"] or not usage[place, "recurrent"] else "recurrent"
        our_cache = usage[place, "kv"] + usage[place, "recurrent"] + usage[place, "expert_cache"]
        residuals[place, "weights"] = residual(usage[place, "weights"], weights)
        residuals[place, cache_kind] = residual(our_cache, cache)
        if place in roles:
            if place != HOST and roles[place].pipelined and not roles[place].prepares_inputs:
                compute = _later_card_compute_bytes(plan, result, place)
            more = residual(usage[place, "compute"], compute)
            graphs.append(probed_graph(config, place, roles[place], more))
    return replace(cache_correction, residuals=residuals, graphs=tuple(graphs))


def _later_card_compute_bytes(plan: Plan, result: ProbeResult, place: str) -> int:
    """The compute buffer on a pipeline's later card, which the probe does not report exactly.

    For CUDA, builds 7880 and 11669 report four activations too many. Half of that is kept, for a
    build that reports less. Vulkan cuts the buffer into parts, so that the probe's can come out far
    smaller than the first card's. The real one was at least four activations smaller."""
    model, main_gpu = plan.config.model, plan.placement.main_gpu
    size, activation_bytes = result.rows[place].compute_bytes, 4 * plan.config.ubatch * model.width
    traits = next(device.traits for device in plan.placement.devices if device.name == place)
    if traits.has_cuda_kernels:
        return max(size - 2 * activation_bytes, 0)
    if traits.has_vulkan_shaders and main_gpu and main_gpu.name in result.rows:
        first_bytes = result.rows[main_gpu.name].compute_bytes
        # Only the first card holds the embeddings for each block.
        if not model.layer_input_width and size < first_bytes - 8 * activation_bytes:
            return first_bytes - 4 * activation_bytes
    return size


def _probed_cache_bytes(plan: Plan, result: ProbeResult) -> int:
    """The KV cache and the recurrent state. The probe counts the expert cache with them."""
    total = sum(row.context_bytes for row in result.rows.values())
    return total - expert_cache.usage(plan.config, plan.placement).total()


def _computed_cache_bytes(config: Configuration) -> int:
    caches = size_caches(config)
    return caches.kv_before[-1] + caches.recurrent_before[-1]


def _cache_agrees(plan: Plan, correction: ProbeCorrection, result: ProbeResult) -> bool:
    ours = _computed_cache_bytes(replace(plan.config, correction=correction))
    theirs = _probed_cache_bytes(plan, result)
    return abs(theirs - ours) <= ours * _TOLERANCE + 2 * len(result.rows) * MIB


def _growth_context(plan: Plan) -> int:
    return _PAST_ANY_WINDOW * plan.config.cache.streams


def _measure_cache_growth(plan: Plan, short: ProbeResult, long: ProbeResult) -> ProbeCorrection:
    config, context = plan.config, _growth_context(plan)
    growing = max(_probed_cache_bytes(plan, long) - _probed_cache_bytes(plan, short), 0)
    # Whatever does not grow may be in a checkpoint, so that bounds one from above.
    rounding = 2 * MIB * sum(1 for row in short.rows.values() if row.context_bytes)
    state = max(_probed_cache_bytes(plan, short) - growing, 0) + rounding

    stateless = ProbeCorrection(flash=config.correction.flash, state_bytes=0)
    at_short = replace(config, cache=config.cache._replace(context=context), correction=stateless)
    scale = growing / (_computed_cache_bytes(at_short) or 1)
    return replace(stateless, kv_scale=scale, state_bytes=state // config.cache.slots)


def _resized_for_probe(plan: Plan, context: int) -> Plan:
    """The plan with another -c in its flags. Nothing else changes, so it is only for a probe."""
    others = (decision for decision in plan.decisions if decision.setting != Settings.ctx_size)
    return replace(plan, decisions=(*others, Decision(Settings.ctx_size, context, reason="")))


def _apply_probed_capabilities(plan: Plan, result: ProbeResult) -> Plan:
    """Applies what the probe shows about the build, which outranks its number and its help.

    Only the inputs and the configuration change, so the caller must add up the sizes again."""
    plan = _set_capabilities(plan, **result.capabilities)
    on_cuda = [d.name for d in plan.placement.devices if d.traits.has_cuda_kernels]
    if on_cuda and (reserves := _reserves_f16_copy(plan, result, on_cuda)) is not None:
        plan = _set_capabilities(plan, reserves_f16_cache_copy=reserves)
    if plan.config.settings.embeddings and plan.config.layout.output:
        logits_bytes = 4 * plan.config.model.vocabulary * plan.config.ubatch
        if max(row.compute_bytes for row in result.rows.values()) + MIB < logits_bytes:
            plan = _set_capabilities(plan, pooling_skips_logits=True)
    return plan


def _set_capabilities(plan: Plan, **capabilities: Any) -> Plan:
    build = replace(plan.inputs.build, **capabilities)
    inputs, config = replace(plan.inputs, build=build), replace(plan.config, build=build)
    return replace(plan, inputs=inputs, config=config)


def _reserves_f16_copy(plan: Plan, result: ProbeResult, places: list[str]) -> bool | None:
    """True if the compute buffers hold the f16 copy of a quantized cache. None: it is not clear."""
    measured = max(result.rows[p].compute_bytes if p in result.rows else 0 for p in places)
    if not measured or not plan.config.cache.offload or plan.config.model.traits.needs_probe:
        return None
    if measured + _MIN_DIFFERENCE_BYTES < f16_cache_copy_bytes(plan.config):
        return False

    def computed_bytes(reserves: bool) -> int:
        config = _set_capabilities(plan, reserves_f16_cache_copy=reserves).config
        config = replace(config, correction=ProbeCorrection(flash=config.correction.flash))
        usage = MemoryAccount(config).usage(plan.placement)
        return max(usage[place, "compute"] for place in places)

    # Earlier builds have other large things in that buffer, which could pass for the copy.
    if plan.config.build.reserves_only_sampled_logits:
        without, with_copy = computed_bytes(False), computed_bytes(True)
        if abs(measured - with_copy) + _MIN_DIFFERENCE_BYTES < measured - without:
            return True
    return None
