"""Each flag that llamafit chose, with its reason and its arithmetic."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from llamafit.memory.caches import full_cells, size_caches
from llamafit.planner.plan import Plan
from llamafit.planner.policy import pinned_context
from llamafit.report import tradeoffs, words
from llamafit.server.arguments import Argument
from llamafit.text import plural
from llamafit.units import MIB, format_size


class Decision(NamedTuple):
    flag: str
    value: str | None
    reason: str


def decisions(plan: Plan, chosen: Iterable[Argument]) -> list[Decision]:
    found = []
    for argument in chosen:
        flag, *values = argument.words
        reason = _REASONS[argument.key or ""]
        text = reason if isinstance(reason, str) else reason(plan)
        found.append(Decision(flag, values[0] if values else None, text))
    return found


def _total(plan: Plan, kind: str) -> str:
    return format_size(sum(pool.bytes_of(kind) for pool in plan.pools))


def _context(plan: Plan) -> str:
    why = tradeoffs.context(plan) or "All that the model was trained on."
    if pinned_context(plan.setup):
        why = "The tokens that you gave each slot, times the slots."
    caches = size_caches(plan.setup, plan.settings)
    if not caches.full_cell_bytes:
        return why
    cells = full_cells(plan.setup, plan.settings) * plan.settings.streams
    size = cells * caches.full_cell_bytes
    windows = caches.kv_before[-1] - size
    more = f", and {format_size(windows)} of sliding windows" if windows > 0 else ""
    each = format_size(caches.full_cell_bytes)
    return f"{why} {cells:,} × {each} = {format_size(size)} of KV cache{more}."


def _cache_type(plan: Plan) -> str:
    request = plan.setup.request
    if request.type_k or request.type_v:
        return "Follows the type that you gave, as far as it can: most builds need a matching pair."
    return tradeoffs.cache_type(plan) or f"Full quality, in {_total(plan, 'kv')}."


def _layers(plan: Plan) -> str:
    units = plan.setup.units
    if not plan.setup.machine.devices:
        return "No GPU is in use."
    if plan.gpu_units == units:
        return f"Every layer: {plural(units - 1, 'block')} + the output layer."
    return f"{plan.gpu_units} of {units} layers: the most whose attention and cache fit."


def _split(plan: Plan) -> str:
    pools = {pool.name: pool for pool in plan.device_pools}
    shares = (
        f"{count} in {format_size(pools[device.name].planned_bytes)} on {device.name}"
        for device, count in zip(plan.placement.devices, plan.placement.counts, strict=True)
    )
    return f"The fastest split of the layers that fits: {', '.join(shares)}."


def _devices(plan: Plan) -> str:
    if not plan.placement.devices:
        return "No layer goes to a GPU, so none is opened."
    return tradeoffs.cards(plan) or "Only the devices that the plan counts on."


def _overrides(plan: Plan) -> str:
    moved = plan.placement.moved
    if not moved:
        return f"Matches no tensor, and so turns pipelining off. {tradeoffs.cards(plan)}"
    read = format_size(sum(piece.read_bytes for piece in moved))
    return f"{tradeoffs.spill(plan)} A token reads {read} of these {plural(len(moved), 'tensor')}."


def _slots(plan: Plan) -> str:
    return tradeoffs.slots(plan) or f"{plural(plan.settings.slots, 'request')} at a time."


def _flash(plan: Plan) -> str:
    if plan.settings.flash:
        return "The plan needs flash attention, and `auto` could turn it off."
    return "Flash attention does not work for this model here, so the plan does without."


def _prompt_cache(plan: Plan) -> str:
    why = tradeoffs.prompt_cache(plan) or "The server's default fits."
    peak, limit = plan.saved.prompt_cache_bytes(plan.limits), plan.limits.cache_ram_mib * MIB
    if peak <= limit:
        return why
    return (
        f"{why} This build saves a conversation before it drops one: "
        f"{format_size(limit)} + {format_size(peak - limit)} = {format_size(peak)} at the peak."
    )


def _checkpoints(plan: Plan) -> str:
    saved = plan.saved
    if not saved.checkpoint_bytes:
        return "The server's default. This model makes none."
    why = tradeoffs.checkpoints(plan) or "The server's default fits."
    count = plan.limits.checkpoints + saved.spare_checkpoints
    each = format_size(saved.checkpoint_bytes)
    return (
        f"{why} {plural(saved.slots, 'slot')} × {count} × {each} = {_total(plan, 'checkpoints')}."
    )


_REASONS: dict[str, str | Callable[[Plan], str]] = {
    "gpu_layers": _layers,
    "devices": _devices,
    "split": _split,
    "overrides": _overrides,
    "context": _context,
    "type_k": _cache_type,
    "type_v": lambda plan: f"The cache is {words.cache_type(plan)}: V follows K where it can.",
    "slots": _slots,
    "unified": "The slots share one cache, so any of them may use the whole context.",
    "ubatch": tradeoffs.ubatch,
    "flash": _flash,
    "cache_ram_mib": _prompt_cache,
    "checkpoints": _checkpoints,
    "repack": "Repacked weights are a copy in RAM, and could not be read from disk as needed.",
    "mmap": "With the file mapped, this build gives Metal the host's tensors too.",
    "fit": "The server's own fitting would change the plan.",
    "projector_offload": lambda plan: tradeoffs.projector(plan) or "The plan uses no GPU.",
    "draft_devices": "The draft stays whole on the device that has the most room.",
    "draft_gpu_layers": lambda plan: f"All of the draft: {_total(plan, 'draft')} with its cache.",
}
