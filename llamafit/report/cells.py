"""The cells of a table that has a row for each plan: where it runs, its context and its speeds."""

from collections.abc import Iterable

from llamafit.planner.plan import Plan
from llamafit.report.page import BAD, CAUTION, GOOD, Cell, styled
from llamafit.report.words import context_label, has_rates, prompt_rates, reply_rates
from llamafit.units import format_size

SPEED_TITLES = ("Prompt", "Reply")
FROM_EMPTY_TO_FULL = "Speeds are for an empty→full context."


def where_cell(plan: Plan) -> Cell:
    if plan.is_refused:
        return styled("does not fit", BAD)
    if plan.paged_bytes:
        return styled("part on disk", CAUTION)
    if not plan.gpu_layers:
        return styled("CPU", CAUTION if plan.inputs.machine.devices else "")
    if plan.ram_weight_bytes:
        place = "on CPU" if plan.inputs.machine.has_unified_memory else "in RAM"
        return styled(f"{format_size(plan.ram_weight_bytes)} {place}", CAUTION)
    used = plan.placement.busy_device_count
    return styled("GPU" if used == 1 else f"{used} GPUs", GOOD)


def context_cell(plan: Plan) -> str:
    return "" if plan.is_refused else context_label(plan.context, plan.config.cache.streams)


def speed_cells(plan: Plan) -> list[str]:
    if plan.is_refused:
        return ["", ""]
    mark = "" if has_rates(plan) else "~"
    return [rates and mark + rates for rates in (prompt_rates(plan), reply_rates(plan))]


def speed_note(plans: Iterable[Plan]) -> str:
    note = "Speeds are estimates, in tokens a second, for an empty→full context"
    if any(plan.fits and not has_rates(plan) for plan in plans):
        return f"{note}; ~ marks a rough one, for hardware whose speed is not known."
    return f"{note}."
