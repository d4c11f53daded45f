"""The cells of a table that has a row for each plan: where it runs, its context and its speeds."""

from collections.abc import Iterable

from llamafit.launch.wording import has_rates, where
from llamafit.planner.plan import Plan
from llamafit.report.page import BAD, CAUTION, GOOD, Cell, styled
from llamafit.report.words import context_label, prompt_rates, reply_rates

SPEED_TITLES = ("Prompt", "Reply")
FROM_EMPTY_TO_FULL = "Speeds are for an empty→full context."


def where_cell(plan: Plan) -> Cell:
    return styled(where(plan).label, where_style(plan))


def where_style(plan: Plan) -> str:
    if plan.is_refused:
        return BAD
    return GOOD if where(plan).is_best else CAUTION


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
