"""The phrases about a plan that launch records, advice and screens share."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from llamafit.hardware.chips import short_name
from llamafit.hardware.machine import place_name
from llamafit.model.shape import Model
from llamafit.planner.plan import Plan
from llamafit.text import and_list
from llamafit.units import GIB, format_rate, format_size, round_up

_MOST_NAMED_GPUS = 2


class Where(NamedTuple):
    label: str  # for a table or a summary
    sentence: str
    is_best: bool = False  # the machine has no faster place for it


def where(plan: Plan) -> Where:
    """Say where the model runs. Every screen, record and sentence takes it from here."""
    if plan.is_refused:
        return Where("does not fit", "It does not fit.")
    if plan.paged_bytes:
        on_disk = format_size(plan.paged_bytes)
        in_ram = format_size(plan.ram_weight_bytes - plan.paged_bytes)
        rest = f"and the rest is on {_gpu_names(plan)}" if plan.gpu_layers else "for the CPU"
        sentence = f"{in_ram} of weights are in RAM and {on_disk} on disk, {rest}."
        return Where(f"{on_disk} on disk", sentence)
    if not plan.gpu_layers:
        return Where("CPU", "It runs on the CPU.", is_best=not plan.inputs.machine.devices)
    gpus = _gpu_names(plan)
    if not plan.ram_weight_bytes and not plan.config.cache.offload:
        sentence = f"The weights are on {gpus}, but the cache is in RAM, which slows it."
        return Where("cache in RAM", sentence)
    if not plan.ram_weight_bytes:
        count = plan.placement.busy_device_count
        label = "GPU" if count == 1 else f"{count} GPUs"
        return Where(label, f"It is fully offloaded to {gpus}.", is_best=True)
    size, moved = format_size(plan.ram_weight_bytes), plan.placement.moved
    has_all_layers = plan.gpu_layers == plan.config.layer_count
    only_experts = has_all_layers and moved and all(tensor.expert for tensor in moved)
    part = f"{size} of {'experts' if only_experts else 'weights'}"
    if plan.inputs.machine.has_unified_memory:
        return Where(f"{size} on CPU", f"{part} run on the CPU, and the rest on {gpus}.")
    if only_experts:
        return Where(f"{size} in RAM", f"{part} are in RAM, and the rest is on {gpus}.")
    return Where(f"{size} in RAM", f"{part} are in RAM, which slows it. The rest is on {gpus}.")


def _gpu_names(plan: Plan) -> str:
    used = [pool.device for pool in plan.device_pools if pool.device and pool.bytes_of("weights")]
    names = Counter("" if d.traits.is_remote else short_name(d.description) for d in used)
    if not names or "" in names or len(names) > _MOST_NAMED_GPUS:
        return f"{len(used)} GPUs" if len(used) > 1 else "the GPU"
    return gpu_list(names.elements())


def gpu_list(names: Iterable[str]) -> str:
    """Return a phrase such as "2 × RTX 3090 and the RTX 3060"."""
    counts = Counter(names).items()
    return and_list(f"{count} × {name}" if count > 1 else f"the {name}" for name, count in counts)


def title(model: Model) -> str:
    return f"{model.name} ({model.quant})" if model.quant else model.name


def summary(plan: Plan) -> str:
    model = plan.inputs.model
    parts = [model.name, model.quant, f"{context_in_full(plan)} tokens", where(plan).label]
    return " · ".join(filter(None, parts))


def context_in_full(plan: Plan) -> str:
    """Return the context with all of its digits, such as 32,768 or 4 × 131,072."""
    cache = plan.config.cache
    return f"{cache.streams} × {cache.cells:,}" if cache.streams > 1 else f"{cache.context:,}"


def cache_type(plan: Plan) -> str:
    return "/".join(dict.fromkeys((plan.candidate.type_k, plan.candidate.type_v)))


def has_rates(plan: Plan) -> bool:
    """True if speeds can be given in tokens a second: on a CPU or on known GPUs."""
    return plan.speed.is_absolute or not plan.gpu_layers


def context_and_speed(plan: Plan, tokens: str = "") -> str:
    """Return a phrase such as "32,768 tokens of context, about 40 tokens/s at first"."""
    about = "about" if has_rates(plan) else "at a guess"
    context = f"{tokens or context_in_full(plan)} tokens of context"
    if not plan.config.generates:
        return f"{context}, reads {about} {format_rate(plan.speed.prompt_tps)} tokens/s"
    rate = format_rate(plan.empty_speed.generation_tps)
    each = " each" if plan.turn.users > 1 else ""
    return f"{context}, {about} {rate} tokens/s{each} at first"


def shortfall(plan: Plan) -> str:
    """Say why a plan does not fit."""
    sentences = []
    for pool in plan.shortfalls:
        margin = f" and a margin of {format_size(pool.margin_bytes)}" if pool.margin_bytes else ""
        sentences.append(
            f"{place_name(pool.name)} is short by "
            f"{format_size(pool.short_bytes)}: it has {format_size(pool.available_bytes)} "
            f"for {format_size(pool.planned_bytes)}{margin}."
        )
    if not sentences:
        return "--gpu-only was given, and there is no GPU to use."
    if plan.inputs.settings.gpu_only and plan.vram_needed_bytes:
        sentences.append(_vram_needed(plan))
    return " ".join(sentences)


def _vram_needed(plan: Plan) -> str:
    size = f"{round_up(plan.vram_needed_bytes, GIB) // GIB} GiB"
    if len(plan.placement.devices) > 1:
        vram = f"About {size} of VRAM across these cards"
    else:
        vram = f"An idle card with {size} of VRAM"
    return f"{vram} would do, for {plan.context:,} tokens in a {cache_type(plan)} cache."
