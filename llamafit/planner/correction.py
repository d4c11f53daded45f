"""Learns from a probe what the header did not tell."""

from collections.abc import Callable
from dataclasses import replace

from llamafit.core.machine import HOST
from llamafit.core.probe_result import ProbeResult
from llamafit.core.units import MIB
from llamafit.memory.account import MemoryAccount
from llamafit.memory.caches import size_caches
from llamafit.memory.configuration import Configuration, ProbeCorrection
from llamafit.memory.placement import Placement
from llamafit.memory.probed import probed_graph
from llamafit.planner.decide import with_decisions
from llamafit.planner.decision import Cause, Decision
from llamafit.planner.evaluate import complete, evaluation_of
from llamafit.planner.plan import Plan
from llamafit.planner.probed_capabilities import with_probed_capabilities

Measure = Callable[[Plan], ProbeResult]

_AGREES = 0.02  # of the cache; within this the computed shape of it is taken to be right
_PAST_ANY_WINDOW = 65536  # cells; a window grows with the context until it is full


def corrected(plan: Plan, result: ProbeResult, measure: Measure) -> Plan:
    """The same flags, with the measured figures in place of ours and the host's caches redone."""
    plan = with_probed_capabilities(plan, result)
    earlier = plan.config.correction
    shape = replace(earlier, residuals={}, graphs=())
    is_unknown = plan.config.model.traits.needs_probe and shape.state_bytes is None
    if is_unknown or not _cache_agrees(replace(plan.config, correction=shape), result):
        shape = _cache_shape(plan, measure)
    misplaced = _misplaced_bytes(plan, result)
    is_exact = plan.config.split_mode != "tensor" and not misplaced
    learned = _with_residuals(plan, shape, result, is_exact)
    learned = replace(learned, graphs=earlier.graphs + learned.graphs)
    inputs = replace(plan.inputs, correction=learned)
    checked = complete(evaluation_of(inputs, plan.candidate), plan.placement)
    return with_decisions(replace(checked, measured=is_exact, misplaced_bytes=misplaced))


def _misplaced_bytes(plan: Plan, result: ProbeResult) -> int:
    """The weights that the probe has in another place than the plan, if they are many."""
    tally = MemoryAccount(_as_probed(plan, ProbeCorrection())).tally(_by_layer(plan))
    places = result.rows.keys() | {place for place, kind in tally if kind == "weights"}
    differences = [
        _probed_weight_bytes(plan, result, place) - tally[place, "weights"] for place in places
    ]
    more = sum(size for size in differences if size > 0)
    less = -sum(size for size in differences if size < 0)
    least_bytes = max(plan.config.model.size_bytes * _AGREES, len(places) * MIB)
    return min(more, less) if min(more, less) > least_bytes else 0


def _as_probed(plan: Plan, shape: ProbeCorrection) -> Configuration:
    # The probe never maps the file, which decides whether a tied embedding is counted twice.
    unmapped = plan.config.host_weights._replace(mmap=False, load_mode=None)
    return replace(plan.config, correction=shape, host_weights=unmapped)


def _by_layer(plan: Plan) -> Placement:
    """The table shows -sm row as a split by layer, and -sm tensor is probed as one."""
    return plan.placement._replace(shares=())


def _probed_weight_bytes(plan: Plan, result: ProbeResult, place: str) -> int:
    size = result.rows[place].model_bytes if place in result.rows else 0
    # The probe counts a table that stays on disk as if it were in RAM.
    return size - plan.config.layout.on_disk_bytes if place == HOST else size


def _with_residuals(
    plan: Plan, shape: ProbeCorrection, result: ProbeResult, is_exact: bool
) -> ProbeCorrection:
    """A probe that is not exact can only raise a figure."""
    config, by_layer = _as_probed(plan, shape), _by_layer(plan)
    account = MemoryAccount(config)
    tally, roles = account.tally(by_layer), account.roles(by_layer)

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
        cache_kind = "kv" if tally[place, "kv"] or not tally[place, "recurrent"] else "recurrent"
        our_cache = tally[place, "kv"] + tally[place, "recurrent"]
        residuals[place, "weights"] = residual(tally[place, "weights"], weights)
        residuals[place, cache_kind] = residual(our_cache, cache)
        if place in roles:
            more = residual(tally[place, "compute"], compute)
            graphs.append(probed_graph(config, place, roles[place], more))
    return replace(shape, residuals=residuals, graphs=tuple(graphs))


def _probed_cache_bytes(config: Configuration, result: ProbeResult) -> int:
    total = sum(row.context_bytes for row in result.rows.values())
    return total - config.host_weights.expert_cache_mib * MIB


def _computed_cache_bytes(config: Configuration) -> int:
    caches = size_caches(config)
    return caches.kv_before[-1] + caches.recurrent_before[-1]


def _cache_agrees(config: Configuration, result: ProbeResult) -> bool:
    ours, theirs = _computed_cache_bytes(config), _probed_cache_bytes(config, result)
    return abs(theirs - ours) <= ours * _AGREES + 2 * len(result.rows) * MIB


def _cache_shape(plan: Plan, measure: Measure) -> ProbeCorrection:
    """Tells the cache that grows from the state that does not, by a context and its double."""
    config, context = plan.config, _PAST_ANY_WINDOW * plan.config.cache.streams
    short, long = measure(_with_context(plan, context)), measure(_with_context(plan, 2 * context))
    growing = max(_probed_cache_bytes(config, long) - _probed_cache_bytes(config, short), 0)
    # Whatever does not grow may be in a checkpoint, so that bounds one from above.
    rounding = 2 * MIB * sum(1 for row in short.rows.values() if row.context_bytes)
    state = max(_probed_cache_bytes(config, short) - growing, 0) + rounding

    stateless = ProbeCorrection(flash=config.correction.flash, state_bytes=0)
    at_short = replace(config, cache=config.cache._replace(context=context), correction=stateless)
    scale = growing / (_computed_cache_bytes(at_short) or 1)
    return replace(stateless, kv_scale=scale, state_bytes=state // config.cache.slots)


def _with_context(plan: Plan, context: int) -> Plan:
    """Only to be probed: its flags have this context, and nothing else of it is redone."""
    others = (decision for decision in plan.decisions if decision.setting != "cache.context")
    return replace(plan, decisions=(*others, Decision("cache.context", context, Cause.REQUIRED)))
