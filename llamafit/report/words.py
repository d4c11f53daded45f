"""Short phrases about a plan, shared by the table, the JSON and the launch record."""

from llamafit.machine.known import short_name
from llamafit.machine.pools import HOST
from llamafit.planner.plan import Plan, Pool
from llamafit.planner.speed import is_known
from llamafit.text import plural
from llamafit.units import format_size

LABELS = {
    "weights": "Weights",
    "kv": "KV cache",
    "recurrent": "Recurrent state",
    "compute": "Compute",
    "output": "Output",
    "projector": "Projector",
    "lora": "Adapters",
    "draft": "Draft",
    "scratch": "scratch",
    "driver": "driver",
    "process": "process",
    "checkpoints": "checkpoints",
    "prompt_cache": "prompt cache",
}


def summary(plan: Plan) -> str:
    model, settings = plan.setup.model, plan.settings
    tokens = (
        f"{settings.streams} × {settings.cells:,}"
        if settings.streams > 1
        else f"{settings.context:,}"
    )
    parts = [model.name, model.quant, f"{tokens} tokens", where(plan)]
    return " · ".join(filter(None, parts))


def where(plan: Plan) -> str:
    if not plan.fits:
        return "does not fit"
    if not plan.gpu_units:
        return "on the CPU"
    if plan.spilled_bytes:
        return f"{format_size(plan.spilled_bytes)} on the host"
    used = sum(count > 0 for count in plan.placement.counts)
    gpus = "the GPU" if used == 1 else f"{used} GPUs"
    return f"all {plural(plan.gpu_units, 'layer')} on {gpus}"


def pool_title(pool: Pool) -> str:
    if pool.device:
        return f"{pool.name} {short_name(pool.device.description)[:16]}".strip()
    sharing = dict.fromkeys(item.place for item in pool.items if item.place != HOST)
    return " + ".join(["Host", *sharing])


def cache_type(plan: Plan) -> str:
    return "/".join(dict.fromkeys((plan.settings.type_k, plan.settings.type_v)))


def tokens_per_second(plan: Plan) -> float | None:
    return round(1 / plan.token_s, 1) if plan.fits and is_known(plan.placement) else None


def speed(plan: Plan, best_token_s: float, absolute: bool) -> str:
    """Relative to the best of those shown, where a device's bandwidth is not known."""
    if not absolute:
        return f"{best_token_s / plan.token_s:.0%}"
    return f"{1 / plan.token_s:.{0 if plan.token_s < 0.1 else 1}f} t/s"


def speed_legend(absolute: bool) -> str:
    return "speeds are estimates" if absolute else "%: estimated speed against the best"


def shortfall(plan: Plan) -> str:
    sentences = []
    for pool in plan.shortfalls:
        margin = f" and a margin of {format_size(pool.margin_bytes)}" if pool.margin_bytes else ""
        sentences.append(
            f"{'The host' if pool.name == HOST else pool.name} is short by "
            f"{format_size(pool.short_bytes)}: it has {format_size(pool.available_bytes)} "
            f"for {format_size(pool.planned_bytes)}{margin}."
        )
    return " ".join(sentences) or "--gpu-only was given, and there is no GPU to use."
