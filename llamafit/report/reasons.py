"""The reason for each flag that llamafit chose.

Every decision has a reason. If it rejected another value, that is its tradeoff: what the plan gave
up. --details and the JSON add the arithmetic behind its size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llamafit.advice import Reason
from llamafit.launch.flags import spelled_decisions
from llamafit.llamacpp.command import words_of
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Decision, Plan
from llamafit.planner.rereading import cache_ram_mib_for
from llamafit.report.arithmetic import arithmetic
from llamafit.report.differences import differences
from llamafit.report.words import planned_size, speed_change
from llamafit.text import plural
from llamafit.units import MIB, format_size

TUNED = "`llamafit tune` measured this to be fastest here."
_MTP_IS_ON = "MTP is on: the model drafts its own tokens."
_NOTED_WHEN_OFF = (Settings.flash_attn, Settings.mmproj_offload)
_ONLY_JUST = 1.05
_SPACING = "With this spacing, the checkpoints cover a full conversation."
_NO_CONVERSATIONS = "A server that only embeds or reranks has no conversation to keep."


class ExplainedFlag(NamedTuple):
    flag: str
    value: str | None
    reason: str


def explained_flags(plan: Plan) -> list[ExplainedFlag]:
    found = []
    for decision, argument in spelled_decisions(plan):
        flag, *values = argument.words
        reason = f"{_reason(plan, decision)} {arithmetic(plan, decision)}".strip()
        found.append(ExplainedFlag(flag, next(iter(values), None), reason))
    return found


def short_reason(plan: Plan, decision: Decision) -> str:
    """Leaves out what the headline and the table of other contexts say."""
    if decision.setting is Settings.ctx_size:
        return without_comparison(_reason(plan, decision))
    if decision.setting is Settings.override_tensor:
        return "Moves weights to RAM, but keeps attention on the GPU."
    return _reason(plan, decision)


def _reason(plan: Plan, decision: Decision) -> str:
    reason = TUNED if decision.reason.kind is Reason.TUNED else _REASONS[decision.setting]
    if isinstance(reason, str):
        return tradeoff(plan, decision) or reason
    return reason(plan, decision)


def notes(plan: Plan) -> list[str]:
    """The tradeoffs that change how the server behaves, for a screen that lists no flags."""
    found = []
    for decision in plan.decisions:
        is_off = decision.setting in _NOTED_WHEN_OFF and not decision.value
        if decision.setting is Settings.spec_type and plan.chooses_mtp:
            found.append(f"{_MTP_IS_ON} --spec-type none turns it off.")
        elif is_off or decision.setting is Settings.devices:
            found.append(tradeoff(plan, decision))
    return [sentence for sentence in (*found, _tuned(plan)) if sentence]


def tradeoff(plan: Plan, decision: Decision) -> str:
    """Empty where nothing was given up."""
    if "rejected" not in decision.reason.facts or decision.setting not in _TRADEOFFS:
        return ""
    return _TRADEOFFS[decision.setting](plan, decision, decision.reason.facts["rejected"])


def _tuned(plan: Plan) -> str:
    tuned = [a for decision, a in spelled_decisions(plan) if decision.reason.kind is Reason.TUNED]
    return f"{' '.join(words_of(tuned))}: {TUNED}" if tuned else ""


def _compare(plan: Plan, decision: Decision, flags: str) -> str:
    """What the user would get by adding these flags."""
    is_shared = plan.config.machine != plan.inputs.machine
    start = f"With {flags} in its share of memory" if is_shared else f"With {flags}"
    if not (other := decision.reason.facts["search"]()):
        return f"{start}, it does not fit."
    phrases = differences(plan, other, apart_from=decision.setting)
    return f"{start}: {', '.join(phrases)}." if phrases else f"{start}, it is about as fast."


def without_comparison(reason: str) -> str:
    """Drops the sentence of `_compare`, which always comes last."""
    return reason.partition(" With -")[0]


def _context(plan: Plan, decision: Decision) -> str:
    each = ", for each slot" if plan.base_context < plan.context else ""
    why = tradeoff(plan, decision) or f"All that the model was trained on{each}."
    is_cut = plan.config.cache.cells < plan.config.model.trained_context
    if decision.reason.kind is Reason.BEST and is_cut and not plan.config.generates:
        why = "Enough for the inputs of an embedder. Give -c for longer ones."
    if decision.reason.kind is Reason.FOLLOWS_USER:
        why = "The tokens that you gave each conversation, times their number."
    return why


def _context_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    if decision.reason.kind is Reason.LEAVES_ROOM and plan.is_tight:
        return "Memory is short, so the context stays at its minimum."
    if decision.reason.kind is Reason.LEAVES_ROOM:
        return f"Less than the model's {rejected:,} tokens, to leave room for other models."
    why = "The best balance of length and speed."
    if _has_no_room_to_save_more(plan):
        why = "RAM has no room to save a longer conversation."
    return f"{why} {_compare(plan, decision, f'-c {rejected}')}"


def _has_no_room_to_save_more(plan: Plan) -> bool:
    """Whether RAM is full, and the prompt cache only just holds one conversation."""
    if plan.inputs.settings.cache_ram is not None or not plan.host.is_nearly_full:
        return False
    needed_mib = cache_ram_mib_for(plan.snapshot, plan.limits.checkpoints, conversations=1)
    return needed_mib <= plan.limits.cache_ram_mib <= needed_mib * _ONLY_JUST


def _key_type(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.FOLLOWS_USER:
        return "Follows the type that you gave, as far as it can: most builds need a matching pair."
    if not plan.config.model.has_kv:
        return "The server's default. This model has no KV cache."
    return tradeoff(plan, decision) or f"Full quality, in {planned_size(plan, 'kv')}."


def _cache_type_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    return f"A KV cache of about half the size. {_compare(plan, decision, f'-ctk {rejected}')}"


def _value_type(plan: Plan, decision: Decision) -> str:
    if not plan.config.model.has_kv:
        return "The same."
    return "The type of -ctk, where the model and the build allow that."


def _layers(plan: Plan, decision: Decision) -> str:
    layer_count = plan.config.layer_count
    if decision.reason.kind is Reason.NO_GPU:
        return "No GPU is in use."
    if decision.reason.kind is Reason.BEST:
        but = ", but not all of their weights" if plan.ram_weight_bytes else ""
        return f"All {layer_count} layers{but}."
    return f"Of {layer_count} layers, the most whose attention and cache fit."


def _split(plan: Plan, decision: Decision) -> str:
    if plan.placement.shares:
        return "Each card's share of every layer, by its speed and its room."
    return "The fastest split of the layers that fits."


def _overrides_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    if not decision.value:
        return "No pipeline parallelism, to save its buffers: long prompts use one card at a time."
    parts = []
    for expert, what in ((True, "experts"), (False, "FFN tensors")):
        if size := sum(tensor.size_bytes for tensor in decision.value if tensor.expert == expert):
            parts.append(f"{format_size(size)} of {what}")
    return f"In RAM: {' and '.join(parts)}, so that attention stays on the GPU."


def _slots(plan: Plan, decision: Decision) -> str:
    if plan.inputs.users:
        return "A slot for each user, with a context that the others cannot take."
    if not plan.inputs.holds_conversations:
        return f"{plural(decision.value, 'request')} at a time."
    if decision.reason.kind is Reason.FOLLOWS_USER:
        return _slots_for_users_flag(plan)
    if decision.value > 1 and plan.inputs.settings.ctx_size:
        return "Your -c holds the model's whole context so many times."
    if decision.value > 1:
        return "There is room for so many long conversations, each in a cache of its own."
    return "Requests take turns, so none fails because another has filled the context."


def _slots_for_users_flag(plan: Plan) -> str:
    settings = plan.inputs.settings
    if settings.kv_unified_per_slot:
        return "As many as the context holds with your --kv-unified-per-slot."
    if settings.kv_unified:
        return "The server's default, for the shared context of your -kvu."
    return "The files of --slot-save-path load only with the slots that saved them."


def _swa_full_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    checkpoints = plan.inputs.build.default_checkpoints
    instead = _compare(plan, decision, f"--ctx-checkpoints {checkpoints}")
    why = "Spare memory lets the model go back to any token"
    if other := decision.reason.facts["search"]():
        ratio = plan.full_speed.generation_tps / other.full_speed.generation_tps
        why += f". In a full context, replies are {speed_change(ratio)} for it"
    return f"{why}. {instead}"


def _unified_kv(plan: Plan, decision: Decision) -> str:
    slots = plan.candidate.slots
    if slots == 1 or not plan.config.model.has_kv:
        return "One cache, as the server has by default."
    return f"The {slots} slots share one context, and requests that together need more all fail."


def _devices(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.SLOWER and "rejected" not in decision.reason.facts:
        return f"{decision.value[0]} comes first: it has the best link, and does every upload."
    return tradeoff(plan, decision) or "Only the devices that the plan counts on."


def _devices_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    sentences = []
    for reason, why in (
        (Reason.NO_ROOM, "no room for a layer"),
        (Reason.SLOWER, "the plan is faster without"),
        (Reason.FOLLOWS_USER, "-ngl 0 offloads no layer"),
    ):
        if names := [device.name for device in rejected if device.reason is reason]:
            sentences.append(f"{', '.join(names)} left out: {why}.")
    return " ".join(sentences)


def _main_gpu(plan: Plan, decision: Decision) -> str:
    return "It counts among the devices of --device, which keeps the server off a full card."


def _prompt_cache(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.UNUSED:
        return _NO_CONVERSATIONS
    if not decision.value:
        return "RAM has no room to save a conversation."
    if plan.loses_conversations:
        return "All that RAM has room for, which saves only shorter conversations."
    each_bytes = plan.snapshot.entry_bytes(plan.conversation_tokens, plan.limits.checkpoints)
    count = max(decision.value * MIB // max(each_bytes, 1), 1)
    return f"Room to save {plural(count, 'full conversation')}, of {format_size(each_bytes)}."


def _checkpoints(plan: Plan, decision: Decision) -> str:
    if decision.reason.kind is Reason.UNUSED:
        return _NO_CONVERSATIONS
    if not plan.snapshot.checkpoint_bytes:
        return "The server's default. This plan makes none."
    if plan.lacks_checkpoints:
        return (
            f"RAM has no room for more: each takes {format_size(plan.snapshot.checkpoint_bytes)}."
        )
    return "Places to go back to, so that an edit does not cost the whole history."


def _threads(plan: Plan, decision: Decision) -> str:
    default = plan.inputs.machine.server_threads or 0
    if decision.value > default:
        return (
            f"A thread for each performance core. The server would start {default}, since it "
            "expects these cores to have SMT."
        )
    return (
        f"A CPU quota or an affinity mask leaves {plural(decision.value, 'core')}. The server "
        f"would start {default} threads, which is many times slower."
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
    return "The whole draft is on the device that has the most room."


def _draft_layers(plan: Plan, decision: Decision) -> str:
    return f"All of the draft: {planned_size(plan, 'draft')} with its cache."


def _ubatch_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    is_larger = decision.value > rejected
    why = "Larger, to read prompts faster." if is_larger else "Smaller, to save memory."
    return f"{why} {_compare(plan, decision, f'-ub {rejected}')}"


def _pinning_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    flags = "--mmap" if decision.setting == Settings.mmap else "--load-mode mmap"
    instead = _compare(plan, decision, flags)
    return f"Faster uploads, but a slower start. {instead}"


def _draft_cache_type_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    instead = _compare(plan, decision, f"-ctkd {rejected} -ctvd {rejected}")
    return f"A smaller cache for the draft changes no answer. {instead}"


def _mtp_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    instead = _compare(plan, decision, "--spec-type none")
    return f"{_MTP_IS_ON} {instead}"


def _flash_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    return "No flash attention: it does not work for this model here."


def _projector_tradeoff(plan: Plan, decision: Decision, rejected: Any) -> str:
    if decision.reason.kind is Reason.NO_GPU:
        return ""
    if decision.reason.kind is Reason.UNSUPPORTED:
        return "Projector on the CPU: it can only use the first GPU."
    instead = _compare(plan, decision, "--mmproj-offload")
    return f"Projector on the CPU, which slows images. {instead}"


# A plain text stands where the decision gave nothing up.
_REASONS: dict[AnySetting, str | Callable[[Plan, Decision], str]] = {
    Settings.gpu_layers: _layers,
    Settings.devices: _devices,
    Settings.main_gpu: _main_gpu,
    Settings.tensor_split: _split,
    Settings.override_tensor: "",  # it always has a tradeoff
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
    Settings.cache_type_v_draft: "The type of -ctkd.",
    Settings.cache_ram: _prompt_cache,
    Settings.ctx_checkpoints: _checkpoints,
    Settings.checkpoint_min_step: _SPACING,
    Settings.checkpoint_every: _SPACING,
    Settings.cache_idle_slots: (
        "An idle slot keeps its conversation, so a copy would only crowd the prompt cache."
    ),
    Settings.swa_full: "",  # it always has a tradeoff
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
    Settings.draft_max: "The fastest number of tokens to draft here.",
    Settings.ubatch_size_draft: "MTP runs only the NextN block, which needs no large micro-batch.",
    Settings.devices_draft: _draft_device,
    Settings.gpu_layers_draft: _draft_layers,
}


_TRADEOFFS: dict[AnySetting, Callable[[Plan, Decision, Any], str]] = {
    Settings.spec_type: _mtp_tradeoff,
    Settings.ctx_size: _context_tradeoff,
    Settings.cache_type_k: _cache_type_tradeoff,
    Settings.override_tensor: _overrides_tradeoff,
    Settings.devices: _devices_tradeoff,
    Settings.swa_full: _swa_full_tradeoff,
    Settings.ubatch_size: _ubatch_tradeoff,
    Settings.load_mode: _pinning_tradeoff,
    Settings.mmap: _pinning_tradeoff,
    Settings.cache_type_k_draft: _draft_cache_type_tradeoff,
    Settings.flash_attn: _flash_tradeoff,
    Settings.mmproj_offload: _projector_tradeoff,
}
