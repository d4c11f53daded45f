"""Other commands on screen: offers that may be faster, and suggestions that would fit."""

from llamafit.advice import Advice, Offer, Suggest
from llamafit.launch.alternatives import Alternatives
from llamafit.launch.smaller_quants import LOW_BITS
from llamafit.planner.plan import Plan, where
from llamafit.report.differences import differences
from llamafit.report.headline import context_and_speed
from llamafit.report.largest_models import smaller_model_text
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


def show_shortfall(page: Page, plan: Plan) -> None:
    page.prose(f"Does not fit. {shortfall(plan)}", 0, BAD)


def show_ways_to_fit(page: Page, found: Alternatives) -> None:
    has_any = bool(found.suggestions or found.smaller.quant)
    if has_any:
        page.heading("These would fit")
    for suggestion, command in found.suggestions:
        page.prose(f"{suggestion_text(suggestion)}:")
        page.command(command, 4)
    _show_smaller_quant(page, found)
    page.line()
    sentences = ["Or free some memory, or" if has_any else "Free some memory, or"]
    sentences.append("start it anyway with --force.")
    if found.smaller.largest:
        sentences.append(smaller_model_text(found.smaller.largest))
    page.prose(" ".join(sentences))


def show_faster(page: Page, plan: Plan, found: Alternatives) -> None:
    other_model = smaller_model_text(found.smaller.largest) if found.smaller.largest else ""
    if found.offers or found.smaller.quant or found.placement or other_model:
        page.heading("These may be faster")
    if found.placement:
        advice, command = found.placement
        page.prose(
            f"{SUGGESTIONS[Suggest.AUTO_LAYERS]}, for {context_and_speed(advice.facts['plan'])}:"
        )
        page.command(command, 4)
    _show_smaller_quant(page, found)
    if other_model:
        page.prose(other_model)
    for offer, command in found.offers:
        page.prose(f"{offer_text(plan, offer, with_logprobs=False)}:")
        page.command(command, 4)
    if any(_loses_logprobs(plan, offer) for offer, _ in found.offers):
        page.prose(f"{LOST_LOGPROBS}.")


def _show_smaller_quant(page: Page, found: Alternatives) -> None:
    quant, plan, _ = found.smaller
    if not quant or not plan:
        return
    model = quant.model
    size = format_size(quant.download_bytes or model.size_bytes)
    if not quant.changes:
        name = f"Download {model.quant} (about {size})"
    elif quant.download_bytes:
        name = f"Download {model.quant} ({size})"
    else:
        name = f"Use your {model.quant} ({size})"
    place = " on the GPU" if plan.gpu_layers and plan.fully_offloaded else ""
    text = f"{name}, the largest quant that fits{place}: {context_and_speed(plan)}"
    if model.bits_per_weight < LOW_BITS:
        text += ". So small a quant gives worse answers"
    if found.smaller_command:
        page.prose(f"{text}:")
        page.command(found.smaller_command, 4)
    else:
        page.prose(f"{text}. `llamafit explain hf.co/OWNER/REPO` shows which quants exist.")


def offer_text(plan: Plan, offer: Advice, with_logprobs: bool = True) -> str:
    sentences, draft = [OFFERS[Offer(offer.kind)]], offer.facts["draft"]
    if draft and not draft.path:
        sentences.append(f"That downloads {format_size(draft.model.size_bytes)}")
    if with_logprobs and _loses_logprobs(plan, offer):
        sentences.append(LOST_LOGPROBS)
    effects = differences(plan, offer.facts["plan"])
    details = f" ({', '.join(effects)})" if effects else ""
    gain = speed_change(offer.facts["gain"])
    return f"{'. '.join(sentences)}. A request would be about {gain}{details}"


def _loses_logprobs(plan: Plan, offer: Advice) -> bool:
    starts_drafting = offer.facts["plan"].config.speculation and not plan.config.speculation
    return bool(starts_drafting and not plan.inputs.build.drafts_keep_logprobs)


def suggestion_text(suggestion: Advice) -> str:
    text, place = SUGGESTIONS[Suggest(suggestion.kind)], where(suggestion.facts["plan"])
    return text if place in text else f"{text} ({place})"
