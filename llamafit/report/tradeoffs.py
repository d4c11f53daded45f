"""What a plan gave up, and why: a sentence for each decision that has an alternative."""

from collections.abc import Callable
from typing import Any

from llamafit.advice import Reason
from llamafit.launch.flags import spelled_decisions
from llamafit.llamacpp.command import words_of
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Decision, Plan
from llamafit.report.offers import differences
from llamafit.text import plural
from llamafit.units import MIB, format_size

TUNED = "`llamafit tune` measured this to be fastest here."


def tradeoffs(plan: Plan) -> list[str]:
    by_setting = {decision.setting: decision for decision in plan.decisions}
    sentences = (tradeoff(plan, by_setting[s]) for s in _SENTENCES if s in by_setting)
    return [sentence for sentence in (*sentences, _tuned(plan)) if sentence]


def _tuned(plan: Plan) -> str:
    tuned = [a for decision, a in spelled_decisions(plan) if decision.reason.kind is Reason.TUNED]
    return f"{' '.join(words_of(tuned))}: {TUNED}" if tuned else ""


def tradeoff(plan: Plan, decision: Decision) -> str:
    """Empty where nothing was given up."""
    if "rejected" not in decision.reason.facts:
        return ""
    return _SENTENCES[decision.setting](plan, decision, decision.reason.facts["rejected"])


def _compare(plan: Plan, decision: Decision, flags: str) -> str:
    """What the user would get by adding these flags."""
    is_shared = plan.config.machine != plan.inputs.machine
    start = f"With {flags} in its share of memory" if is_shared else f"With {flags}"
    if not (other := decision.reason.facts["search"]()):
        return f"{start}, it does not fit."
    phrases = differences(plan, other, apart_from=decision.setting)
    return f"{start}: {', '.join(phrases)}." if phrases else f"{start}, it is about as fast."


def _context(plan: Plan, decision: Decision, rejected: Any) -> str:
    tokens = f"{decision.value:,} tokens"
    if decision.reason.kind is Reason.LEAVES_ROOM:
        return f"{tokens} of {rejected:,}, to leave room for other models. Set it with -c."
    return f"{tokens}. {_compare(plan, decision, f'-c {rejected}')}"


def _cache_type(plan: Plan, decision: Decision, rejected: Any) -> str:
    return f"{decision.value} cache. {_compare(plan, decision, f'-ctk {rejected}')}"


def _layers(plan: Plan, decision: Decision, rejected: Any) -> str:
    layers = plural(rejected - decision.value, "whole layer")
    return f"In RAM: {layers}. The GPUs have no room for more."


def _overrides(plan: Plan, decision: Decision, rejected: Any) -> str:
    if not decision.value:
        return "No pipelining, to save its buffers: long prompts use one card at a time."
    parts = []
    for expert, what in ((True, "experts"), (False, "FFN tensors")):
        if size := sum(tensor.size_bytes for tensor in decision.value if tensor.expert == expert):
            parts.append(f"{format_size(size)} of {what}")
    return f"In RAM: {' and '.join(parts)}, so that attention stays on the GPU."


def _devices(plan: Plan, decision: Decision, rejected: Any) -> str:
    sentences = []
    for reason, why in (
        (Reason.NO_ROOM, "no room for a layer"),
        (Reason.SLOWER, "the plan is faster without"),
        (Reason.FOLLOWS_USER, "-ngl 0 offloads no layer"),
    ):
        if names := [device.name for device in rejected if device.reason is reason]:
            sentences.append(f"{', '.join(names)} left out: {why}.")
    return " ".join(sentences)


def _slots(plan: Plan, decision: Decision, rejected: Any) -> str:
    instead = _compare(plan, decision, f"-np {rejected} -kvu")
    return f"{plural(decision.value, 'slot')}. {instead}"


def _ubatch(plan: Plan, decision: Decision, rejected: Any) -> str:
    return f"Micro-batch of {decision.value}. {_compare(plan, decision, f'-ub {rejected}')}"


def _pinning(plan: Plan, decision: Decision, rejected: Any) -> str:
    flags = "--mmap" if decision.setting == Settings.mmap else "--load-mode mmap"
    instead = _compare(plan, decision, flags)
    return f"The weights in RAM are pinned, so the start is slower. {instead}"


def _draft_cache_type(plan: Plan, decision: Decision, rejected: Any) -> str:
    instead = _compare(plan, decision, f"-ctkd {rejected} -ctvd {rejected}")
    return f"{decision.value} cache for the draft, which changes no answer. {instead}"


def _flash(plan: Plan, decision: Decision, rejected: Any) -> str:
    return "No flash attention: it does not work for this model here."


def _projector(plan: Plan, decision: Decision, rejected: Any) -> str:
    if decision.reason.kind is Reason.NO_GPU:
        return ""
    if decision.reason.kind is Reason.UNSUPPORTED:
        return "Projector on the CPU: it can only use the first GPU."
    instead = _compare(plan, decision, "--mmproj-offload")
    return f"Projector on the CPU, which slows images. {instead}"


def _checkpoints(plan: Plan, decision: Decision, rejected: Any) -> str:
    each = format_size(plan.snapshot.checkpoint_bytes)
    if not decision.value:
        return f"No checkpoints, so most turns start over: each takes {each}, {_ram_left(plan)}."
    count = plural(decision.value, "checkpoint")
    return f"{count} a slot, not {rejected}: each takes {each} of RAM."


def _prompt_cache(plan: Plan, decision: Decision, rejected: Any) -> str:
    if not decision.value:
        least = format_size(plan.snapshot.least_prompt_cache_bytes(plan.limits.checkpoints))
        return (
            "No prompt cache, so a conversation that loses its slot starts over: "
            f"the smallest would take {least}, {_ram_left(plan)}."
        )
    sizes = f"{format_size(decision.value * MIB)}, not {format_size(rejected * MIB)}"
    peak_bytes = plan.host.bytes_of("prompt_cache")
    if peak_bytes > decision.value * MIB:  # as the table has it
        sizes += f" ({format_size(peak_bytes)} at its peak)"
    if decision.reason.kind is Reason.LEAVES_ROOM:
        return f"Prompt cache of {sizes}, to leave RAM for other programs."
    return f"Prompt cache of {sizes}: that is what RAM has room for."


def _ram_left(plan: Plan) -> str:
    if plan.inputs.host_cache_bytes is not None:
        return (
            f"and this model's share of RAM for it is {format_size(plan.inputs.host_cache_bytes)}"
        )
    return f"and RAM has {format_size(max(plan.host.spare_bytes, 0))} to spare"


# In the order in which the table lists them.
_SENTENCES: dict[AnySetting, Callable[[Plan, Decision, Any], str]] = {
    Settings.ctx_size: _context,
    Settings.cache_type_k: _cache_type,
    Settings.override_tensor: _overrides,
    Settings.gpu_layers: _layers,
    Settings.devices: _devices,
    Settings.parallel: _slots,
    Settings.ubatch_size: _ubatch,
    Settings.load_mode: _pinning,
    Settings.mmap: _pinning,
    Settings.cache_type_k_draft: _draft_cache_type,
    Settings.flash_attn: _flash,
    Settings.mmproj_offload: _projector,
    Settings.ctx_checkpoints: _checkpoints,
    Settings.cache_ram: _prompt_cache,
}
