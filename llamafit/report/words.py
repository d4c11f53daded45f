"""Short phrases about a plan, shared by the table and the JSON."""

from llamafit.hardware.chips import short_name
from llamafit.llamacpp.backends import HOST
from llamafit.planner.plan import Plan, Pool
from llamafit.units import format_size, format_tokens

LABELS = {
    "weights": "Weights",
    "kv": "KV cache",
    "recurrent": "Recurrent state",
    "compute": "Compute",
    "output": "Output",
    "projector": "Projector",
    "expert_cache": "Expert cache",
    "lora": "Adapters",
    "draft": "Draft",
    "scratch": "scratch",
    "driver": "driver",
    "process": "process",
    "checkpoints": "checkpoints",
    "prompt_cache": "prompt cache",
}


def pool_title(pool: Pool) -> str:
    if pool.device:
        return f"{pool.name} {short_name(pool.device.description)[:16]}".strip()
    sharing = dict.fromkeys(item.place for item in pool.items if item.place != HOST)
    return " + ".join(["RAM", *sharing])


def cache_type(plan: Plan) -> str:
    return "/".join(dict.fromkeys((plan.candidate.type_k, plan.candidate.type_v)))


def tokens_per_second(plan: Plan) -> float | None:
    is_known = not plan.is_refused and plan.speed.is_absolute and plan.config.generates
    return round(plan.speed.generation_tps, 1) if is_known else None


def speed(plan: Plan, best_turn_seconds: float, absolute: bool) -> str:
    """Tokens a second, or a share of the best one shown if a device's bandwidth is not known."""
    if not absolute:
        return f"{best_turn_seconds / plan.speed.turn_seconds:.0%}"
    return f"{reply_rates(plan) or prompt_rates(plan)} t/s"


def prompt_rates(plan: Plan) -> str:
    """Tokens a second in an empty context and in a full one. An embedder has only one rate."""
    if not plan.config.generates:
        return rate(plan.speed.prompt_tps)
    return f"{rate(plan.empty_speed.prompt_tps)}→{rate(plan.full_speed.prompt_tps)}"


def reply_rates(plan: Plan) -> str:
    if not plan.config.generates:
        return ""
    return f"{rate(plan.empty_speed.generation_tps)}→{rate(plan.full_speed.generation_tps)}"


def duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.0f} hours"
    if seconds >= 120:
        return f"{seconds / 60:.0f} minutes"
    return f"{rate(max(seconds, 0.1))} s"


def speed_change(ratio: float) -> str:
    if ratio >= 10:
        return f"{ratio:.0f} times as fast"
    if ratio >= 1.5:
        return f"{ratio:.1f} times as fast"
    if round(ratio, 2) == 1:
        return "as fast"
    return f"{ratio - 1:.0%} faster" if ratio > 1 else f"{1 - ratio:.0%} slower"


def speed_legend(absolute: bool) -> str:
    return (
        "speeds are estimates, empty→full context"
        if absolute
        else "%: estimated speed against the best"
    )


def rate(tps: float) -> str:
    """An estimate deserves two digits."""
    return f"{float(f'{tps:.2g}'):,.0f}" if tps >= 9.95 else f"{tps:.1f}"


def context_label(context: int, streams: int) -> str:
    """Where each slot has a context of its own, that one is what a conversation can use."""
    if streams == 1:
        return format_tokens(context)
    return f"{streams} × {format_tokens(context // streams)}"


def context_in_full(plan: Plan) -> str:
    """The context with all of its digits, such as 32,768 or 4 × 131,072."""
    cache = plan.config.cache
    return f"{cache.streams} × {cache.cells:,}" if cache.streams > 1 else f"{cache.context:,}"


def has_rates(plan: Plan) -> bool:
    """Whether speeds can be shown in tokens a second: on a CPU or on known GPUs."""
    return plan.speed.is_absolute or not plan.gpu_layers


def planned_size(plan: Plan, kind: str) -> str:
    return format_size(sum(pool.bytes_of(kind) for pool in plan.pools))
