"""What this machine can run, for a user who has not picked a model yet."""

from llamafit.model.quants import Q4_K_M
from llamafit.planner.largest_models import READING_TPS, LargestModel, LargestModels
from llamafit.report.cells import SPEED_TITLES, context_cell, speed_cells, speed_note, where_cell
from llamafit.report.page import HEADING, QUIET, Cell, Page, titles
from llamafit.units import format_size


def show_largest_models(page: Page, largest: LargestModels, beside_servers: bool = False) -> None:
    found = [each for each in largest if each]
    page.prose(f"What this machine can run{' beside that' if beside_servers else ''}", 0, HEADING)
    if not found:
        page.prose(
            f"No model of 1B parameters or more fits now and replies at {READING_TPS} tokens/s."
        )
        return
    rows = [titles("Up to", "File", "Where", "Context", *SPEED_TITLES)]
    page.table([*rows, *map(_row, found)], "<><>")
    page.prose(
        f"MoE is a mixture of experts. These are typical models at {Q4_K_M.name} that reply at "
        f"{READING_TPS} tokens/s or more. {speed_note(each.plan for each in found)}",
        style=QUIET,
    )


def _row(largest: LargestModel) -> list[Cell]:
    size, plan = largest
    name = f"{size.billions}B dense"
    if size.active_billions:
        name = f"{size.billions}B MoE, {size.active_billions}B active"
    file_size = format_size(plan.inputs.model.size_bytes)
    return [name, file_size, where_cell(plan), context_cell(plan), *speed_cells(plan)]


def smaller_model_text(largest: LargestModels) -> str:
    sizes = []
    if dense := largest.dense:
        sizes.append(f"a dense one of up to {dense.size.billions}B parameters")
    if mixture := largest.mixture:
        sizes.append(f"a mixture of experts of up to {mixture.size.billions}B")
    if not sizes:
        return ""
    return f"A smaller model runs well here: {', or '.join(sizes)}, at {Q4_K_M.name}."


def show_next_steps(page: Page) -> None:
    page.heading("Next")
    steps = [
        ["llamafit list", "how each of your models would run"],
        ["llamafit explain hf.co/OWNER/REPO", "which quant of a model to download"],
        ["llamafit serve MODEL", "start the server"],
    ]
    page.table(steps, "<")
