"""Each flag that llamafit chose, with its reason and its arithmetic."""

from collections.abc import Callable
from typing import NamedTuple

from llamafit.advice import Reason
from llamafit.launch.flags import spelled_decisions
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Decision, Plan
from llamafit.report import words
from llamafit.report.tradeoffs import TUNED, tradeoff
from llamafit.text import plural
from llamafit.units import MIB, format_size

_NO_CONVERSATIONS = "A server that only embeds or reranks has no conversation to keep."


class ExplainedFlag(NamedTuple):
    flag: str
    value: str | None
    reason: str


def explained_flags(plan: Plan) -> list[ExplainedFlag]:
    found = []
    for decision, argument in spelled_decisions(plan):
        flag, *values = argument.words
        reason = TUNED if decision.reason.kind is Reason.TUNED else _REASONS[decision.setting]
        if isinstance(reason, str):
            text = tradeoff(plan, decision) or reason
        else:
            text = reason(plan, decision)
        found.append(ExplainedFlag(flag, values[0] if values else None, text))
    return found


def _total(plan: Plan, kind: str) -> str:
    return format_size(sum(pool.bytes_of(kind) for pool in plan.pools))


def _context(plan: Plan, decision: Decision) -> str:
    why = tradeoff(plan, decision) or "All that the model was trained on."
    is_cut = plan.config.cache.cells < plan.config.model.trained_context
    if decision.reason.kind is Reason.BEST and is_cut and not plan.config.generates:
        why = "Enough for the inputs of an embedder. Give -c for longer ones."
    if decision.reason.kind is Reason.FOLLOWS_USER:
        why = "The tokens that you gave each conversation, times their number."
    cells, cell_bytes, window_bytes = plan.kv_parts
    if not cell_bytes:
        return why
    more = f", and {format_size(window_bytes)} of sliding windows" if window_bytes > 0 else ""
    each, size = format_size(cell_bytes), format_size(cells * cell_bytes)
    return f"{why} {cells:,} × {each} = {size} of KV cache{more}."


def _key_type(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.FOLLOWS_USER:
        return "Follows the type that you gave, as far as it can: most builds need a matching pair."
    if not plan.config.model.has_kv:
        return "The server's default. This model has no KV cache."
    return tradeoff(plan, decision) or f"Full quality, in {_total(plan, 'kv')}."


def _value_type(plan: Plan, decision: Decision) -> str:
    if not plan.config.model.has_kv:
        return "The same."
    return f"The cache is {words.cache_type(plan)}: V follows K where it can."


def _layers(plan: Plan, decision: Decision) -> str:
    layer_count = plan.config.layer_count
    if decision.reason.kind is Reason.NO_GPU:
        return "No GPU is in use."
    if decision.reason.kind is Reason.BEST:
        return f"Every layer: {plural(layer_count - 1, 'block')} + the output layer."
    return f"{decision.value} of {layer_count} layers: the most whose attention and cache fit."


def _split(plan: Plan, decision: Decision) -> str:
    pools = {pool.name: pool for pool in plan.device_pools}
    if plan.placement.shares:
        sizes = (
            f"{format_size(pools[device.name].planned_bytes)} on {device.name}"
            for device in plan.placement.devices
        )
        return f"Each card's share of every layer, by its speed and its room: {', '.join(sizes)}."
    shares = (
        f"{count} in {format_size(pools[device.name].planned_bytes)} on {device.name}"
        for device, count in zip(plan.placement.devices, decision.value, strict=True)
    )
    return f"The fastest split of the layers that fits: {', '.join(shares)}."


def _overrides(plan: Plan, decision: Decision) -> str:
    why, moved = tradeoff(plan, decision), decision.value
    if not moved:
        return f"Matches no tensor, and so turns pipelining off. {why}"
    read = format_size(sum(tensor.read_bytes for tensor in moved))
    return f"{why} A token reads {read} of these {plural(len(moved), 'tensor')}."


def _slots(plan: Plan, decision: Decision) -> str:
    if plan.inputs.users:
        return "A slot for each user, with a context that the others cannot take."
    return tradeoff(plan, decision) or f"{plural(decision.value, 'request')} at a time."


def _unified_kv(plan: Plan, decision: Decision) -> str:
    slots = plan.candidate.slots
    if slots == 1 or not plan.config.model.has_kv:
        return "One cache, as the server has by default."
    return (
        f"The {slots} slots share one context. Any of them may use all of it, but requests that "
        "together need more all fail. --users gives each conversation its own."
    )


def _devices(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.SLOWER and "rejected" not in decision.reason.facts:
        return f"{decision.value[0]} comes first: it has the best link, and does every upload."
    return tradeoff(plan, decision) or "Only the devices that the plan counts on."


def _main_gpu(plan: Plan, decision: Decision) -> str:
    return "It counts among the devices of --device, which keeps the server off a full card."


def _prompt_cache(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.UNUSED:
        return _NO_CONVERSATIONS
    why = tradeoff(plan, decision) or "The server's default fits."
    if decision.value > plan.inputs.build.default_cache_ram_mib:
        full = format_size(
            plan.snapshot.entry_bytes(plan.snapshot.slot_tokens, plan.limits.checkpoints)
        )
        why = f"More than the server's default, since a full conversation takes {full}."
    peak, limit = plan.snapshot.prompt_cache_bytes(plan.limits), decision.value * MIB
    if peak <= limit:
        return why
    return (
        f"{why} This build saves a conversation before it drops one: "
        f"{format_size(limit)} + {format_size(peak - limit)} = {format_size(peak)} at the peak."
    )


def _checkpoints(plan: Plan, decision: Decision) -> str:
    snapshot = plan.snapshot
    if decision.reason.kind is Reason.UNUSED:
        return _NO_CONVERSATIONS
    if not snapshot.checkpoint_bytes:
        return "The server's default. This model makes none."
    why = tradeoff(plan, decision) or "The server's default fits."
    slots, count = plural(snapshot.slots, "slot"), decision.value + snapshot.spare_checkpoints
    each = format_size(snapshot.checkpoint_bytes)
    return f"{why} {slots} × {count} × {each} = {_total(plan, 'checkpoints')}."


def _threads(plan: Plan, decision: Decision) -> str:
    return (
        f"A CPU quota or an affinity mask leaves {plural(decision.value, 'core')}. The server "
        f"would start {plan.inputs.machine.server_threads} threads, which is many times slower."
    )


def _no_repack(plan: Plan, decision: Decision) -> str:
    if plan.config.paging:
        return "Repacked weights are a copy in RAM, which could not be read from disk."
    return "The GPU could not help with prompts if the weights in RAM were repacked."


def _lazy_table(plan: Plan, decision: Decision) -> str:
    size = format_size(plan.config.layout.on_disk_bytes)
    return f"A table of {size} stays on disk, and its rows are read as they are needed."


def _draft_device(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind == Reason.REQUIRED:
        return "The draft uses tensors of the model's last layers, so it runs where they are."
    return "The draft stays whole on the device that has the most room."


def _draft_layers(plan: Plan, decision: Decision) -> str:
    return f"All of the draft: {_total(plan, 'draft')} with its cache."


# A plain text stands where the decision gave nothing up.
_REASONS: dict[AnySetting, str | Callable[[Plan, Decision], str]] = {
    Settings.gpu_layers: _layers,
    Settings.devices: _devices,
    Settings.main_gpu: _main_gpu,
    Settings.tensor_split: _split,
    Settings.override_tensor: _overrides,
    Settings.ctx_size: _context,
    Settings.cache_type_k: _key_type,
    Settings.cache_type_v: _value_type,
    Settings.parallel: _slots,
    Settings.kv_unified: _unified_kv,
    Settings.flash_attn: "The plan needs flash attention, and `auto` could turn it off.",
    Settings.ubatch_size: (
        "An input has to fit in one micro-batch, so that is as long as it can be."
    ),
    Settings.batch_size: "The server would lower -ub to this.",
    Settings.load_mode: "The weights in RAM are pinned.",
    Settings.cache_type_k_draft: "A smaller cache for the draft changes no answer.",
    Settings.cache_type_v_draft: "V follows K.",
    Settings.cache_ram: _prompt_cache,
    Settings.ctx_checkpoints: _checkpoints,
    Settings.repack: _no_repack,
    Settings.no_host: "Weights in pinned RAM would count against the GPU driver's limit.",
    Settings.mmap: "With the file mapped, this build gives Metal the CPU's tensors too.",
    Settings.threads: _threads,
    Settings.fit: "The server's own fitting would change the plan.",
    Settings.mtmd_batch_max_tokens: (
        "Images are encoded one at a time, since each takes its own buffers."
    ),
    Settings.mmproj_offload: "The plan uses no GPU.",
    Settings.lazy_mode: _lazy_table,
    Settings.spec_type: "The kind of draft that the file's header describes.",
    Settings.devices_draft: _draft_device,
    Settings.gpu_layers_draft: _draft_layers,
}
