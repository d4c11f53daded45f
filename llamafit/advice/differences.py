"""How another plan differs from this one, in phrases. Reasons, offers and hints all use these."""

from collections.abc import Iterator

from llamafit.advice.alternatives import flags_of, plan_changed_command
from llamafit.launch.steps import ModelLaunch
from llamafit.launch.wording import cache_type, context_in_full
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change
from llamafit.text import plural
from llamafit.units import format_size, format_speedup

_LEAST_SPEED_CHANGE = 0.01


def compare_decisions(launch: ModelLaunch) -> dict[AnySetting, str]:
    """For each decision that a flag could overrule, say what the command gives with that flag."""
    plan, sentences = launch.plan, {}
    for decision in plan.decisions if plan.fits else ():
        if not decision.instead:
            continue
        if not (other := plan_changed_command(launch, Change(decision.instead))):
            continue
        start = f"With {flags_of(decision.instead)}"
        if other.is_refused:
            sentence = f"{start}, it does not fit."
        elif not other.fits:
            sentence = f"{start}, it may run out of memory."
        elif phrases := differences(plan, other, apart_from=decision.setting):
            sentence = f"{start}: {', '.join(phrases)}."
        else:
            sentence = f"{start}, it is about as fast."
        sentences[decision.setting] = sentence
    return sentences


def differences(plan: Plan, other: Plan, apart_from: AnySetting | None = None) -> list[str]:
    """List how `other` differs. `apart_from` is the setting that was changed to get it."""
    phrases = [phrase for setting, phrase in _settings(plan, other) if setting is not apart_from]
    phrases += _memory(plan, other)
    if other.passes_vulkan_limit and not plan.passes_vulkan_limit:  # the estimates leave that out
        return [*phrases, "attention on the CPU, past Vulkan's 4 GiB for one tensor"]
    return [*phrases, *_speeds(plan, other)]


def gains(plan: Plan, better: Plan) -> list[str]:
    """List only the speeds, the context and the weights: what a user would close a program for."""
    phrases = list(_speeds(plan, better))
    if better.context != plan.context:
        phrases.append(f"a context of {context_in_full(better)}")
    if plan.ram_weight_bytes and not better.ram_weight_bytes:
        phrases.append("no weights in RAM")
    return phrases


def _settings(plan: Plan, other: Plan) -> Iterator[tuple[AnySetting, str]]:
    ours, theirs = plan.candidate, other.candidate
    if other.base_context != plan.base_context:
        yield Settings.ctx_size, f"a context of {other.base_context:,}"
    if cache_type(other) != cache_type(plan):
        yield Settings.cache_type_k, f"the cache in {cache_type(other)}"
    if theirs.slots != ours.slots:
        yield Settings.parallel, plural(theirs.slots, "slot")
    if other.chooses_mtp != plan.chooses_mtp and not other.inputs.settings.drafts:
        yield Settings.spec_type, "MTP" if other.chooses_mtp else "no MTP"
    if theirs.ubatch != ours.ubatch:
        yield Settings.ubatch_size, f"a micro-batch of {theirs.ubatch}"
    if theirs.swa_full != ours.swa_full:
        yield Settings.swa_full, "--swa-full" if theirs.swa_full else "no --swa-full"
    if theirs.projector_on_host != ours.projector_on_host:
        place = "CPU" if theirs.projector_on_host else "GPU"
        yield Settings.mmproj_offload, f"the projector on the {place}"


def _memory(plan: Plan, other: Plan) -> Iterator[str]:
    if other.ram_weight_bytes != plan.ram_weight_bytes and (plan.gpu_layers or other.gpu_layers):
        if in_ram_bytes := other.ram_weight_bytes - other.paged_bytes:
            yield f"{format_size(in_ram_bytes)} of weights in RAM"
        else:
            yield "no weights in RAM"
    elif plan.candidate.leaves_room and not other.candidate.leaves_room:
        yield "no room for another program to open the card"
    if other.paged_bytes and other.paged_bytes != plan.paged_bytes:
        yield f"{format_size(other.paged_bytes)} of experts read from disk"
    if other.placement.busy_device_count != plan.placement.busy_device_count:
        yield plural(other.placement.busy_device_count, "GPU")
    elif plan.placement.pipelined and not (other.placement.pipelined or other.placement.shares):
        yield "no pipeline parallelism"
    if other.gpu_layers and (kv_bytes := other.usage[HOST, "kv"]) > plan.usage[HOST, "kv"]:
        yield f"{format_size(kv_bytes)} of KV cache in RAM"
    if other.loses_conversations and not plan.loses_conversations:
        yield "no room to save a full conversation"
    if other.lacks_checkpoints and not plan.lacks_checkpoints:
        yield f"only {plural(other.limits.checkpoints, 'checkpoint')}"


def _speeds(plan: Plan, other: Plan) -> Iterator[str]:
    for name, ours, theirs in (
        ("replies", plan.speed.generation_tps, other.speed.generation_tps),
        ("prompts", plan.speed.prompt_tps, other.speed.prompt_tps),
    ):
        if ours and abs(theirs / ours - 1) >= _LEAST_SPEED_CHANGE:
            yield f"{name} {format_speedup(theirs / ours)}"
    if other.candidate.swa_full != plan.candidate.swa_full:  # its cost grows with the depth
        ratio = other.full_speed.generation_tps / plan.full_speed.generation_tps
        yield f"replies in a full context {format_speedup(ratio)}"
