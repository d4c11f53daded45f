"""How another plan differs from this one, in phrases. Reasons, offers and hints all use these."""

from collections.abc import Iterator

from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Plan
from llamafit.report.words import cache_type, speed_change
from llamafit.text import plural
from llamafit.units import MIB, format_size

_LEAST_SPEED_CHANGE = 0.01
_LEAST_CACHE_CHANGE = 0.1
_LEAST_CHECKPOINT_CHANGE = 0.25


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
        phrases.append(f"a context of {better.context:,}")
    if plan.ram_weight_bytes and not better.ram_weight_bytes:
        phrases.append("no weights in RAM")
    return phrases


def _settings(plan: Plan, other: Plan) -> Iterator[tuple[AnySetting, str]]:
    ours, theirs = plan.candidate, other.candidate
    if theirs.context != ours.context:
        yield Settings.ctx_size, f"a context of {theirs.context:,}"
    if cache_type(other) != cache_type(plan):
        yield Settings.cache_type_k, f"the cache in {cache_type(other)}"
    if theirs.slots != ours.slots:
        yield Settings.parallel, plural(theirs.slots, "slot")
    if other.chooses_mtp != plan.chooses_mtp and not other.inputs.settings.drafts:
        yield Settings.spec_type, "MTP" if other.chooses_mtp else "no MTP"
    if theirs.ubatch != ours.ubatch:
        yield Settings.ubatch_size, f"a micro-batch of {theirs.ubatch}"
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
    fewer = plan.limits.checkpoints * (1 - _LEAST_CHECKPOINT_CHANGE)
    if other.snapshot.checkpoint_bytes and other.limits.checkpoints < fewer:
        yield plural(other.limits.checkpoints, "checkpoint")
    mib = other.limits.cache_ram_mib
    if mib < plan.limits.cache_ram_mib * (1 - _LEAST_CACHE_CHANGE):
        yield f"a prompt cache of {format_size(mib * MIB)}" if mib else "no prompt cache"


def _speeds(plan: Plan, other: Plan) -> Iterator[str]:
    for name, ours, theirs in (
        ("replies", plan.speed.generation_tps, other.speed.generation_tps),
        ("prompts", plan.speed.prompt_tps, other.speed.prompt_tps),
    ):
        if ours and abs(theirs / ours - 1) >= _LEAST_SPEED_CHANGE:
            yield f"{name} {speed_change(theirs / ours)}"
