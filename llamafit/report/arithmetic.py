"""The arithmetic behind the size that a flag stands for, for --details and the JSON."""

from collections.abc import Callable

from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Decision, Plan
from llamafit.report.words import planned_size
from llamafit.text import plural
from llamafit.units import MIB, format_size


def arithmetic(plan: Plan, decision: Decision) -> str:
    """Return a sentence, or an empty text for a flag that stands for no size."""
    sentence = _ARITHMETIC.get(decision.setting)
    return sentence(plan, decision) if sentence else ""


def _context(plan: Plan, decision: Decision) -> str:
    cells, cell_bytes, window_bytes = plan.kv_parts
    if not cell_bytes:
        return ""
    more = f", and {format_size(window_bytes)} of sliding windows" if window_bytes > 0 else ""
    each, size = format_size(cell_bytes), format_size(cells * cell_bytes)
    return f"{cells:,} × {each} = {size} of KV cache{more}."


def _split(plan: Plan, decision: Decision) -> str:
    pools = {pool.name: pool for pool in plan.device_pools}
    shares = []
    for device, count in zip(plan.placement.devices, decision.value, strict=True):
        size = f"{format_size(pools[device.name].planned_bytes)} on {device.name}"
        shares.append(size if plan.placement.shares else f"{count} in {size}")
    return f"That is {', '.join(shares)}."


def _overrides(plan: Plan, decision: Decision) -> str:
    if not (moved := decision.value):
        return ""
    size = format_size(sum(tensor.size_bytes for tensor in moved))
    read = format_size(sum(tensor.read_bytes for tensor in moved))
    return f"That is {size} in {plural(len(moved), 'tensor')}, of which a token reads {read}."


def _draft(plan: Plan, decision: Decision) -> str:
    return f"That is {planned_size(plan, 'draft')} with its cache."


def _prompt_cache(plan: Plan, decision: Decision) -> str:
    peak, limit = plan.snapshot.prompt_cache_bytes(plan.limits), decision.value * MIB
    if peak <= limit:
        return ""
    return (
        "This build saves a conversation before it drops one: "
        f"{format_size(limit)} + {format_size(peak - limit)} = {format_size(peak)} at the peak."
    )


def _checkpoints(plan: Plan, decision: Decision) -> str:
    snapshot = plan.snapshot
    if not plan.inputs.generates or not snapshot.checkpoint_bytes:
        return ""
    slots, count = plural(snapshot.slots, "slot"), decision.value + snapshot.spare_checkpoints
    each = format_size(snapshot.checkpoint_bytes)
    return f"{slots} × {count} × {each} = {planned_size(plan, 'checkpoints')}."


_ARITHMETIC: dict[AnySetting, Callable[[Plan, Decision], str]] = {
    Settings.ctx_size: _context,
    Settings.tensor_split: _split,
    Settings.override_tensor: _overrides,
    Settings.gpu_layers_draft: _draft,
    Settings.cache_ram: _prompt_cache,
    Settings.ctx_checkpoints: _checkpoints,
}
