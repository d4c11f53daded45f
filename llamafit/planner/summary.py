"""A plan in one line, as the table's heading and the launch record have it."""

from llamafit.core.text import plural
from llamafit.core.units import format_size
from llamafit.planner.plan import Plan


def summary(plan: Plan) -> str:
    model, cache = plan.inputs.model, plan.config.cache
    tokens = f"{cache.streams} × {cache.cells:,}" if cache.streams > 1 else f"{cache.context:,}"
    parts = [model.name, model.quant, f"{tokens} tokens", where(plan)]
    return " · ".join(filter(None, parts))


def where(plan: Plan) -> str:
    if not plan.fits:
        return "does not fit"
    if not plan.gpu_layers:
        return "on the CPU"
    if plan.spilled_bytes:
        return f"{format_size(plan.spilled_bytes)} in RAM"
    used = plan.placement.busy_device_count
    gpus = "the GPU" if used == 1 else f"{used} GPUs"
    return f"all {plural(plan.gpu_layers, 'layer')} on {gpus}"
