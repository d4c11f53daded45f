"""What a plan gave up, and why: a sentence for each decision that has an alternative."""

from collections.abc import Callable

from llamafit.core.text import plural
from llamafit.core.units import MIB, format_size
from llamafit.launch.flags import spelled_decisions
from llamafit.planner.decision import Alternative, Cause, Decision
from llamafit.planner.plan import Plan
from llamafit.report.words import speed_change
from llamafit.server.command import words_of

TUNED = "`llamafit tune` measured this to be fastest here."
_PASSES_VULKAN_LIMIT = "would pass Vulkan's 4 GiB for one tensor, as flash attention is off"
_LEAST_SHOWN_RATIO = 1.01  # a smaller gain would read as 0%


def tradeoffs(plan: Plan) -> list[str]:
    by_setting = {decision.setting: decision for decision in plan.decisions}
    sentences = (tradeoff(plan, by_setting[s]) for s in _SENTENCES if s in by_setting)
    return [sentence for sentence in (*sentences, _tuned(plan)) if sentence]


def _tuned(plan: Plan) -> str:
    tuned = [a for decision, a in spelled_decisions(plan) if decision.cause is Cause.TUNED]
    return f"{' '.join(words_of(tuned))}: {TUNED}" if tuned else ""


def tradeoff(plan: Plan, decision: Decision) -> str:
    """Empty where nothing was given up."""
    if decision.alternative is None:
        return ""
    return _SENTENCES[decision.setting](plan, decision, decision.alternative)


def _would(plan: Plan, cause: Cause, lost: Alternative) -> str:
    """What the alternative would have done."""
    slower = f"about {max(1 - plan.speed.turn_seconds / (lost.turn_seconds or 1), 0.01):.0%} slower"
    match cause:
        case Cause.SPILLS:
            size = format_size(lost.spilled_bytes - plan.spilled_bytes)
            more = " more" if plan.spilled_bytes else ""
            return f"would put {size}{more} of weights in RAM, {slower}"
        case Cause.PAGES:
            return f"would read more experts from disk, {slower}"
        case Cause.SLOWER:
            return f"would be {slower}"
        case Cause.TAKES_RAM:
            return "would take RAM from the caches that make a second turn fast"
        case Cause.SHORTENS_CONTEXT:
            return "would shorten the context"
        case Cause.LEAVES_ROOM:
            return "would leave no room for another program to open the card"
        case Cause.NOT_WORTH_A_PROBE:
            return "would gain too little to be worth another probe"
        case Cause.TENSOR_TOO_LARGE:
            return _PASSES_VULKAN_LIMIT
    return "would not fit"


def _context(plan: Plan, decision: Decision, lost: Alternative) -> str:
    why = {
        Cause.NO_ROOM: "no more fits",
        Cause.TENSOR_TOO_LARGE: f"more {_PASSES_VULKAN_LIMIT}",
        Cause.TAKES_RAM: "more would take RAM that the rest needs",
        Cause.LEAVES_ROOM: "more would leave no room for other programs",
        Cause.NOT_WORTH_A_PROBE: "the probe confirmed this, and little more would fit",
    }.get(decision.cause, "more would cost over 10% of the speed at a short context")
    if decision.cause is Cause.SPILLS and plan.whole:
        why = "more would not stay on the GPU"
    return f"{decision.value:,} of {lost.value:,} tokens: {why}. Set it with -c."


def _cache_type(plan: Plan, decision: Decision, lost: Alternative) -> str:
    return f"{decision.value} cache: {lost.value} {_would(plan, decision.cause, lost)}."


def _layers(plan: Plan, decision: Decision, lost: Alternative) -> str:
    layers = plural(lost.value - decision.value, "whole layer")
    return f"In RAM: {layers}. The GPUs have no room for more."


def _overrides(plan: Plan, decision: Decision, lost: Alternative) -> str:
    if not decision.value:
        return "No pipelining: its buffers do not fit, so long prompts use one card at a time."
    parts = []
    for expert, what in ((True, "experts"), (False, "FFN tensors")):
        if size := sum(tensor.size_bytes for tensor in decision.value if tensor.expert == expert):
            parts.append(f"{format_size(size)} of {what}")
    return f"In RAM: {' and '.join(parts)}, so that attention stays on the GPU."


def _devices(plan: Plan, decision: Decision, lost: Alternative) -> str:
    sentences = []
    for cause, why in (
        (Cause.NO_ROOM, "no room for a layer"),
        (Cause.SLOWER, "the plan is faster without"),
        (Cause.FOLLOWS_PIN, "-ngl 0 offloads no layer"),
    ):
        if names := [device.name for device in lost.value if device.cause is cause]:
            sentences.append(f"{', '.join(names)} left out: {why}.")
    return " ".join(sentences)


def _slots(plan: Plan, decision: Decision, lost: Alternative) -> str:
    return f"{plural(decision.value, 'slot')}: {lost.value} {_would(plan, decision.cause, lost)}."


def _ubatch(plan: Plan, decision: Decision, lost: Alternative) -> str:
    if decision.value > lost.value:
        return f"Micro-batch of {decision.value}, not {lost.value}: {_prompt_gain(plan, lost)}."
    instead = _would(plan, decision.cause, lost)
    return f"Micro-batch of {decision.value}: {lost.value} {instead}."


def _pinning(plan: Plan, decision: Decision, lost: Alternative) -> str:
    gain = _prompt_gain(plan, lost)
    if plan.candidate.ubatch > plan.inputs.build.default_ubatch:
        gain += "; short prompts gain more"
    return f"The weights in RAM are pinned: {gain}. The start is slower."


def _prompt_gain(plan: Plan, lost: Alternative) -> str:
    ratio = plan.speed.prompt_tps / lost.prompt_tps if lost.prompt_tps else 0
    if ratio < _LEAST_SHOWN_RATIO:
        return "prompts are about as fast"
    prompts = speed_change(ratio)
    if lost.turn_seconds < plan.speed.turn_seconds * _LEAST_SHOWN_RATIO:
        return f"prompts are about {prompts}"
    saved = 1 - plan.speed.turn_seconds / lost.turn_seconds
    return f"prompts are about {prompts}, and a turn {saved:.0%} shorter"


def _draft_cache_type(plan: Plan, decision: Decision, lost: Alternative) -> str:
    instead = _would(plan, decision.cause, lost)
    return f"{decision.value} cache for the draft, which changes no answer: {lost.value} {instead}."


def _flash(plan: Plan, decision: Decision, lost: Alternative) -> str:
    return "No flash attention: it does not work for this model here."


def _projector(plan: Plan, decision: Decision, lost: Alternative) -> str:
    if decision.cause is Cause.NO_GPU:
        return ""
    if decision.cause is Cause.UNSUPPORTED:
        return "Projector on the CPU: it can only use the first GPU."
    instead = _would(plan, decision.cause, lost)
    return f"Projector on the CPU, which slows images: on the GPU it {instead}."


def _checkpoints(plan: Plan, decision: Decision, lost: Alternative) -> str:
    each = format_size(plan.snapshot.checkpoint_bytes)
    if not decision.value:
        return f"No checkpoints, so most turns start over: each takes {each}, {_ram_left(plan)}."
    count = plural(decision.value, "checkpoint")
    return f"{count} a slot, not {lost.value}: each takes {each} of RAM."


def _prompt_cache(plan: Plan, decision: Decision, lost: Alternative) -> str:
    if not decision.value:
        least = format_size(plan.snapshot.least_prompt_cache_bytes(plan.limits.checkpoints))
        return (
            "No prompt cache, so a conversation that loses its slot starts over: "
            f"the smallest would take {least}, {_ram_left(plan)}."
        )
    sizes = f"{format_size(decision.value * MIB)}, not {format_size(lost.value * MIB)}"
    peak_bytes = plan.host.bytes_of("prompt_cache")
    if peak_bytes > decision.value * MIB:  # as the table has it
        sizes += f" ({format_size(peak_bytes)} at its peak)"
    if decision.cause is Cause.LEAVES_ROOM:
        return f"Prompt cache of {sizes}, to leave RAM for other programs."
    return f"Prompt cache of {sizes}: that is what RAM has room for."


def _ram_left(plan: Plan) -> str:
    if plan.inputs.host_cache_bytes is not None:
        return (
            f"and this model's share of RAM for it is {format_size(plan.inputs.host_cache_bytes)}"
        )
    return f"and RAM has {format_size(max(plan.host.spare_bytes, 0))} to spare"


# In the order in which the table lists them.
_SENTENCES: dict[str, Callable[[Plan, Decision, Alternative], str]] = {
    "cache.context": _context,
    "cache.type_k": _cache_type,
    "placement.overrides": _overrides,
    "placement.gpu_layers": _layers,
    "placement.devices": _devices,
    "cache.slots": _slots,
    "batch.ubatch": _ubatch,
    "host_weights.load_mode": _pinning,
    "host_weights.mmap": _pinning,
    "draft.type_k": _draft_cache_type,
    "cache.flash": _flash,
    "projector.offload": _projector,
    "host_caches.checkpoints": _checkpoints,
    "host_caches.cache_ram_mib": _prompt_cache,
}
