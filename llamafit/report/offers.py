"""Other commands on screen: offers that may be faster, and suggestions that would fit."""

from collections.abc import Iterator, Sequence

from llamafit.advice import Advice, Offer, Suggest
from llamafit.launch.alternatives import AdvisedCommand
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner.plan import Plan, where
from llamafit.report.page import BAD, Page
from llamafit.report.warnings import LOST_LOGPROBS, shortfall
from llamafit.report.words import cache_type, speed_change
from llamafit.text import plural
from llamafit.units import MIB, format_size

SUGGESTIONS = {
    Suggest.SHORTER_CONTEXT: "A shorter context",
    Suggest.SHORTER_USER_CONTEXT: "A shorter context for each",
    Suggest.FEWER_USERS: "Fewer users",
    Suggest.Q4_CACHE: "A q4_0 cache, at a cost in quality",
    Suggest.MORE_RAM: "More RAM",
    Suggest.LARGER_MACHINE: "A machine with more RAM",
    Suggest.ALLOW_CPU: "Let part of the model run on the CPU",
    Suggest.AUTO_LAYERS: "Let llamafit choose the layers",
    Suggest.AUTO_SPLIT: "Let llamafit split the model",
    Suggest.ALL_DEVICES: "Use every device",
    Suggest.AUTO_OVERRIDES: "Let llamafit choose the tensors to move",
    Suggest.AUTO_RAM_CACHES: "Let llamafit size the caches in RAM",
    Suggest.AUTO_SLOTS: "Let llamafit choose the slots",
    Suggest.AUTO_CACHE_TYPE: "Let llamafit choose the cache type",
    Suggest.FLASH_ATTENTION: "Use flash attention",
    Suggest.SMALLER_UBATCH: "Use a smaller micro-batch",
    Suggest.SLIDING_WINDOW_ONLY: "Keep only the sliding window",
    Suggest.NO_MINIMUM_CONTEXT: "Allow a shorter context",
    Suggest.NO_DRAFT: "Do without drafting",
    Suggest.AUTO_EVERYTHING: "Leave every choice to llamafit",
}
OFFERS = {
    Offer.MTP: "Let the model draft its own tokens (MTP)",
    Offer.DRAFT_FILE: "Use the draft file that was made for this model",
    Offer.TENSOR_SPLIT: "Let the cards work on each layer together, which is still experimental",
    Offer.TENSOR_SPLIT_AND_MTP: "Use both -sm tensor, which is still experimental, and MTP",
    Offer.EXPERT_CACHE: "Keep all experts in RAM, and cache the most used ones on the GPU",
    Offer.NO_DRAFT: "Do without the draft, which pushes the model off the GPU",
}

_LEAST_SPEED_CHANGE = 0.01
_LEAST_CACHE_CHANGE = 0.1


def show_refusal(page: Page, plan: Plan, found: Sequence[AdvisedCommand]) -> None:
    page.line()
    page.prose(f"Does not fit. {shortfall(plan)}", 0, BAD)
    if found:
        page.heading("These would fit")
    for suggestion, command in found:
        page.prose(f"{suggestion_text(suggestion)}:")
        page.command(command, 4)
    page.line()
    start = "Or take" if found else "Take"
    page.prose(f"{start} a smaller quant, free some memory, or start it anyway with --force.")


def show_offers(page: Page, plan: Plan, offered: Sequence[AdvisedCommand]) -> None:
    if offered:
        page.heading("These may be faster")
    for offer, command in offered:
        page.prose(f"{offer_text(plan, offer)}:")
        page.command(command, 4)


def offer_text(plan: Plan, offer: Advice) -> str:
    effects = differences(plan, offer.facts["plan"])
    details = f" ({', '.join(effects)})" if effects else ""
    gain = speed_change(offer.facts["gain"])
    sentences = [OFFERS[Offer(offer.kind)], *_costs(plan, offer)]
    return f"{'. '.join(sentences)}. A turn would be about {gain}{details}"


def _costs(plan: Plan, offer: Advice) -> Iterator[str]:
    draft, other = offer.facts["draft"], offer.facts["plan"]
    if draft and not draft.path:
        yield f"That downloads {format_size(draft.model.size_bytes)}"
    starts_drafting = other.config.speculation and not plan.config.speculation
    if starts_drafting and plan.inputs.build.drafts_lose_logprobs:
        yield LOST_LOGPROBS


def suggestion_text(suggestion: Advice) -> str:
    return f"{SUGGESTIONS[Suggest(suggestion.kind)]} ({where(suggestion.facts['plan'])})"


def differences(plan: Plan, other: Plan, apart_from: AnySetting | None = None) -> list[str]:
    """How `other` differs from the plan, as phrases. Reasons take their figures from here too.

    `apart_from` is the setting that was changed to get it."""
    phrases = [phrase for setting, phrase in _settings(plan, other) if setting is not apart_from]
    phrases += _memory(plan, other)
    if other.passes_vulkan_limit and not plan.passes_vulkan_limit:  # the estimates leave that out
        return [*phrases, "attention on the CPU, past Vulkan's 4 GiB for one tensor"]
    return [*phrases, *_speeds(plan, other)]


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
    elif plan.placement.pipelined and not other.placement.pipelined:
        yield "no pipelining"
    if (kv_bytes := other.host.bytes_of("kv")) > plan.host.bytes_of("kv"):
        yield f"{format_size(kv_bytes)} of KV cache in RAM"
    if other.snapshot.checkpoint_bytes and other.limits.checkpoints < plan.limits.checkpoints:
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
