"""How another plan differs from this one, in phrases. Reasons, offers and hints all use these."""

from collections.abc import Iterator

from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Plan
from llamafit.report.words import cache_type, context_in_full, speed_change
from llamafit.text import plural
from llamafit.units import format_size

_LEAST_SPEED_CHANGE = 0.01


def differences(plan: Plan, other: Plan, apart_from: AnySetting | None = None) -> list[str]:
    """`apart_from` is the setting that was changed to get `other`."""
    phrases = [phrase for setting, phrase in _settings(plan, other) if setting is not apart_from]
    phrases += _memory(plan, other)
    if other.passes_vulkan_limit and not plan.passes_vulkan_limit:  # the estimates leave that out
        return [*phrases, "attention on the CPU, past Vulkan's 4 GiB for one tensor"]
    return [*phrases, *_speeds(plan, other)]


def gains(plan: Plan, better: Plan) -> list[str]:
    """Only the speeds, the context and the weights: what a user would close a program for."""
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
    if other.ram_weight_bytes != plan.ram_weight_bytes:
        size = f"{format_size(other.ram_weight_bytes)} of" if other.ram_weight_bytes else "no"
        yield f"{size} weights in RAM"
    elif plan.candidate.leaves_room and not other.candidate.leaves_room:
        yield "no room for another program to open the card"
    if other.paged_bytes > plan.paged_bytes:
        yield f"{format_size(other.paged_bytes)} of experts read from disk"
    if other.placement.busy_device_count != plan.placement.busy_device_count:
        yield plural(other.placement.busy_device_count, "GPU")
    elif plan.placement.pipelined and not (other.placement.pipelined or other.placement.shares):
        yield "no pipeline parallelism"
    if (kv_bytes := other.host.bytes_of("kv")) > plan.host.bytes_of("kv"):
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
            yield f"{name} {speed_change(theirs / ours)}"
