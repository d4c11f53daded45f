"""Other commands on screen: offers that may be faster, and suggestions that would fit."""

from collections.abc import Iterator, Sequence

from llamafit.launch.alternatives import OfferedCommand, Suggestion
from llamafit.planner.offers import Offer
from llamafit.planner.plan import Plan
from llamafit.report import words
from llamafit.report.page import BAD, Page
from llamafit.report.words import cache_type, speed_change
from llamafit.text import plural
from llamafit.units import MIB, format_size

_OFFERS = {
    "mtp": "Let the model draft its own tokens (MTP)",
    "tensor-split": "Let the cards work on each layer together, which is still experimental",
    "no-draft": "Do without the draft, which pushes the model off the GPU",
}

_LEAST_SPEED_CHANGE = 0.01
_LEAST_CACHE_CHANGE = 0.1


def show_refusal(page: Page, plan: Plan, found: Sequence[Suggestion]) -> None:
    page.line()
    page.prose(f"Does not fit. {words.shortfall(plan)}", 0, BAD)
    if found:
        page.heading("These would fit")
    for why, command in found:
        page.prose(f"{why}:")
        page.command(command, 4)
    page.line()
    start = "Or take" if found else "Take"
    page.prose(f"{start} a smaller quant, free some memory, or start it anyway with --force.")


def show_offers(page: Page, plan: Plan, offered: Sequence[OfferedCommand]) -> None:
    if offered:
        page.heading("These may be faster")
    for offer, command in offered:
        page.prose(f"{offer_sentence(plan, offer)}:")
        page.command(command, 4)


def offer_sentence(plan: Plan, offer: Offer) -> str:
    effects = differences(plan, offer.plan)
    details = f" ({', '.join(effects)})" if effects else ""
    return f"{_OFFERS[offer.kind]}. A turn would be about {speed_change(offer.gain)}{details}"


def differences(plan: Plan, other: Plan, apart_from: str = "") -> list[str]:
    """Phrases about `other`. `apart_from` is the setting that was changed to get it."""
    phrases = {**dict(_settings(plan, other)), **dict(_memory(plan, other))}
    phrases.pop(apart_from, None)
    if other.passes_vulkan_limit and not plan.passes_vulkan_limit:  # the estimates leave that out
        return [*phrases.values(), "attention on the CPU, past Vulkan's 4 GiB for one tensor"]
    return [*phrases.values(), *_speeds(plan, other)]


def _settings(plan: Plan, other: Plan) -> Iterator[tuple[str, str]]:
    ours, theirs = plan.candidate, other.candidate
    if theirs.context != ours.context:
        yield "cache.context", f"a context of {theirs.context:,}"
    if cache_type(other) != cache_type(plan):
        yield "cache.type_k", f"the cache in {cache_type(other)}"
    if theirs.slots != ours.slots:
        yield "cache.slots", plural(theirs.slots, "slot")
    if theirs.ubatch != ours.ubatch:
        yield "batch.ubatch", f"a micro-batch of {theirs.ubatch}"
    if theirs.projector_on_host != ours.projector_on_host:
        place = "CPU" if theirs.projector_on_host else "GPU"
        yield "projector.offload", f"the projector on the {place}"


def _memory(plan: Plan, other: Plan) -> Iterator[tuple[str, str]]:
    if other.ram_weight_bytes != plan.ram_weight_bytes:
        size = f"{format_size(other.ram_weight_bytes)} of" if other.ram_weight_bytes else "no"
        yield "spilled", f"{size} weights in RAM"
    elif plan.candidate.leaves_room and not other.candidate.leaves_room:
        yield "room", "no room for another program to open the card"
    if other.paged_bytes > plan.paged_bytes:
        yield "paged", f"{format_size(other.paged_bytes)} of experts read from disk"
    if other.placement.busy_device_count != plan.placement.busy_device_count:
        yield "devices", plural(other.placement.busy_device_count, "GPU")
    elif plan.placement.pipelined and not other.placement.pipelined:
        yield "pipeline", "no pipelining"
    if (kv_bytes := other.host.bytes_of("kv")) > plan.host.bytes_of("kv"):
        yield "kv", f"{format_size(kv_bytes)} of KV cache in RAM"
    if other.snapshot.checkpoint_bytes and other.limits.checkpoints < plan.limits.checkpoints:
        yield "checkpoints", plural(other.limits.checkpoints, "checkpoint")
    mib = other.limits.cache_ram_mib
    if mib < plan.limits.cache_ram_mib * (1 - _LEAST_CACHE_CHANGE):
        yield "cache", f"a prompt cache of {format_size(mib * MIB)}" if mib else "no prompt cache"


def _speeds(plan: Plan, other: Plan) -> Iterator[str]:
    for name, ours, theirs in (
        ("replies", plan.speed.generation_tps, other.speed.generation_tps),
        ("prompts", plan.speed.prompt_tps, other.speed.prompt_tps),
    ):
        if ours and abs(theirs / ours - 1) >= _LEAST_SPEED_CHANGE:
            yield f"{name} {speed_change(theirs / ours)}"
