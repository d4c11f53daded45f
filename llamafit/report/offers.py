"""Other commands on screen: offers that may be faster, and suggestions that would fit."""

from collections.abc import Iterator, Sequence

from llamafit.advice import Advice, Offer, Suggest
from llamafit.launch.alternatives import AdvisedCommand
from llamafit.planner.plan import Plan, where
from llamafit.report.differences import differences
from llamafit.report.page import BAD, Page
from llamafit.report.warnings import LOST_LOGPROBS, shortfall
from llamafit.report.words import speed_change
from llamafit.units import format_size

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
