"""What this machine can run, for a user who has not picked a model yet."""

from llamafit.advice.largest_models import LargestModel, LargestModels, is_slow
from llamafit.model.quants import Q4_K_M
from llamafit.report.cells import SPEED_TITLES, context_cell, speed_cells, speed_note, where_cell
from llamafit.report.page import CAUTION, HEADING, QUIET, Cell, Page, styled, titles
from llamafit.units import format_size


def show_largest_models(page: Page, largest: LargestModels) -> None:
    found = [*largest.dense, *largest.mixtures]
    page.prose("What this machine can run", 0, HEADING)
    if not found:
        page.prose("Not even a model of 1B parameters fits in the memory that is free now.")
    else:
        _show_table(page, found)
    page.warnings(largest.warnings)


def _show_table(page: Page, found: list[LargestModel]) -> None:
    rows = [titles("Up to", "File", "Where", "Context", *SPEED_TITLES, "")]
    page.table([*rows, *map(_row, found)], "<><>>><")
    page.prose(
        f"These are typical models at {Q4_K_M.name}. MoE is a mixture of experts, and A3B means "
        "3B active parameters. " + speed_note(each.plan for each in found),
        style=QUIET,
    )


def _row(largest: LargestModel) -> list[Cell]:
    size, plan = largest
    name = f"{size.billions}B dense"
    if size.active_billions:
        name = f"{size.billions}B-A{size.active_billions}B MoE"
    file_size = format_size(plan.inputs.model.size_bytes)
    return [
        name,
        file_size,
        where_cell(plan),
        context_cell(plan),
        *speed_cells(plan),
        styled("slow" if is_slow(plan) else "", CAUTION),
    ]


def show_next_steps(page: Page) -> None:
    page.heading("Next")
    steps = [
        ["llamafit search", "popular models for this machine, with commands"],
        ["llamafit search qwen3 8b", "the same, for a name or a size"],
        ["llamafit list", "how each of the models that you have would run"],
    ]
    page.table(steps, "<")
