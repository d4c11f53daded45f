"""The answer that a plan's screen opens with: what runs, how long, how fast, and where."""

from collections import Counter

from llamafit.hardware.chips import short_name
from llamafit.planner.plan import Plan
from llamafit.report.page import HEADING, Page
from llamafit.report.words import has_rates, rate
from llamafit.text import and_list
from llamafit.units import format_size

_MOST_NAMED_GPUS = 2


def show_headline(page: Page, plan: Plan) -> None:
    model = plan.inputs.model
    name = f"{model.name} ({model.quant})" if model.quant else model.name
    if plan.is_refused:
        page.prose(f"{name}: {_context(plan)}", 0, HEADING)
        return
    page.prose(f"{name}: {context_and_speed(plan)}", 0, HEADING)
    prompts = f" Prompts are read at {rate(plan.speed.prompt_tps)} tokens/s."
    page.prose(_where(plan) + (prompts if plan.config.generates else ""), 0)
    if sharing := _shared_context(plan):
        page.prose(sharing, 0)


def context_and_speed(plan: Plan) -> str:
    speed, about = plan.speed, "about" if has_rates(plan) else "at a guess"
    if not plan.config.generates:
        return f"{_context(plan)}, reads {about} {rate(speed.prompt_tps)} tokens/s"
    each = " each" if plan.turn.users > 1 else ""
    return f"{_context(plan)}, {about} {rate(speed.generation_tps)} tokens/s{each}"


def _context(plan: Plan) -> str:
    cache = plan.config.cache
    if cache.streams > 1:
        return f"{cache.streams} × {cache.cells:,} tokens of context"
    return f"{cache.context:,} tokens of context"


def _where(plan: Plan) -> str:
    if not plan.gpu_layers:
        return "It runs on the CPU."
    if not plan.ram_weight_bytes:
        return f"It is fully offloaded to {_gpus(plan)}."
    moved, gpus = plan.placement.moved, _gpus(plan)
    has_all_layers = plan.gpu_layers == plan.config.layer_count
    only_experts = has_all_layers and moved and all(tensor.expert for tensor in moved)
    part = f"{format_size(plan.ram_weight_bytes)} of {'experts' if only_experts else 'weights'}"
    if plan.paged_bytes:  # a warning says how much
        return f"{part} are in RAM or on disk, and the rest is on {gpus}."
    if plan.inputs.machine.has_unified_memory:
        return f"{part} run on the CPU, and the rest on {gpus}."
    if only_experts:
        return f"{part} are in RAM, and the rest is on {gpus}."
    return f"{part} are in RAM, which slows it. The rest is on {gpus}."


def _gpus(plan: Plan) -> str:
    used = [pool.device for pool in plan.device_pools if pool.device and pool.bytes_of("weights")]
    names = Counter("" if d.traits.is_remote else short_name(d.description) for d in used)
    if not names or "" in names or len(names) > _MOST_NAMED_GPUS:
        return f"{len(used)} GPUs" if len(used) > 1 else "the GPU"
    return and_list(f"{n} × {name}" if n > 1 else f"the {name}" for name, n in names.items())


def _shared_context(plan: Plan) -> str:
    cache = plan.config.cache
    each = cache.cells // cache.slots
    has_conversations = plan.config.generates and plan.config.model.has_kv
    if cache.streams > 1 or each >= cache.slot_tokens or not has_conversations:
        return ""
    return (
        f"{cache.slots} slots share the context: one user can have all of it, but {cache.slots} at "
        f"once can count on only {each:,} tokens each. --users N:CONTEXT gives each their own."
    )
