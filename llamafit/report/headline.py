"""The answer that a plan's screen opens with: what runs, how long, how fast, and where."""

from collections import Counter

from llamafit.hardware.chips import short_name
from llamafit.planner.plan import Plan
from llamafit.report.page import HEADING, Page
from llamafit.report.words import context_in_full, duration, has_rates, rate
from llamafit.text import and_list
from llamafit.units import format_size

_MOST_NAMED_GPUS = 2


def show_headline(page: Page, plan: Plan) -> None:
    model = plan.inputs.model
    name = f"{model.name} ({model.quant})" if model.quant else model.name
    context = f"{context_in_full(plan)} tokens of context"
    if plan.is_refused:
        page.prose(f"{name}: {context}", 0, HEADING)
        return
    page.prose(f"{name}: {context}, {_first_speed(plan)}", 0, HEADING)
    if plan.config.generates:
        page.prose(f"{_where(plan)} {_later_speeds(plan)}", 0)
        page.prose(_requests_at_once(plan), 0)
    else:
        page.prose(_where(plan), 0)


def context_and_speed(plan: Plan) -> str:
    """For a plan that is not the one on screen."""
    text = f"{context_in_full(plan)} tokens of context, {_first_speed(plan)}"
    if plan.config.generates:
        text += f" and {rate(plan.full_speed.generation_tps)} when it is full"
    return text


def _first_speed(plan: Plan) -> str:
    about = "about" if has_rates(plan) else "at a guess"
    if not plan.config.generates:
        return f"reads {about} {rate(plan.speed.prompt_tps)} tokens/s"
    each = " each" if plan.turn.users > 1 else ""
    return f"{about} {rate(plan.empty_speed.generation_tps)} tokens/s{each} at first"


def _later_speeds(plan: Plan) -> str:
    return (
        f"With the context full, replies run at {rate(plan.full_speed.generation_tps)} tokens/s. "
        f"Prompts are read at {rate(plan.empty_speed.prompt_tps)} tokens/s at first, and a full "
        f"context takes {duration(plan.fill_seconds)}."
    )


def _requests_at_once(plan: Plan) -> str:
    cache, tokens = plan.config.cache, plan.conversation_tokens
    if cache.slots == 1:
        return f"One request runs at a time, of up to {tokens:,} tokens, and others wait."
    start = f"{cache.slots} requests run at once"
    has_room_for_all = not cache.unified or cache.slots * tokens <= cache.cells
    if has_room_for_all or not plan.config.model.has_kv:
        return f"{start}, of up to {tokens:,} tokens each."
    return f"{start}, and all of them fail if together they pass {cache.cells:,} tokens."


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
