"""`llamafit list`: a row for each model."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from llamafit.launch.wording import shortfall
from llamafit.model.library import StoredModel
from llamafit.multi.library import ListedPlan, Listing
from llamafit.report.as_json import JsonObject, speed_object
from llamafit.report.cells import SPEED_TITLES, context_cell, speed_cells, speed_note, where_cell
from llamafit.report.page import BAD, HEADING, QUIET, Cell, Page, styled, titles
from llamafit.text import plural
from llamafit.units import format_size

_GAP = "  "


def show_by_name(page: Page, rows: Sequence[Sequence[Cell]], align: str) -> None:
    """A table in which a name that is too long for its column has a line to itself.

    `align` has < or > for each column."""
    texts = [[styled(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*texts, strict=True)]
    room = page.width - sum(widths[1:]) - len(_GAP) * len(widths)
    if page.wraps:  # a log or a pipe keeps each model on one line
        widths[0] = max((row[0].cell_len for row in texts if row[0].cell_len <= room), default=0)
    for name, *figures in texts:
        if name.cell_len > widths[0]:
            page.line(Text.assemble(_GAP, name))
            name = Text()
        line = Text()
        for cell, width, side in zip([name, *figures], widths, align, strict=True):
            padding = " " * (width - cell.cell_len)
            line += Text.assemble(_GAP, *((padding, cell) if side == ">" else (cell, padding)))
        page.line(line)


def show_listing(page: Page, listing: Listing, has_paths: bool) -> None:
    if not listing.rows:
        where = ", ".join(listing.searched) or "the Hugging Face cache, LM Studio or Ollama"
        page.prose(f"No GGUF model was found in {where}.", 0, HEADING)
        page.prose("To find one on Hugging Face: llamafit search", 0)
        page.prose("For a folder of your own: llamafit list ~/models", 0)
        _show_models_file(page, listing)
        return
    rows = [titles("Model", "Size", "Where", "Context", *SPEED_TITLES)]
    rows += [_row(row) for row in listing.rows]
    show_by_name(page, rows, "<><>>>")
    page.line()
    page.prose(speed_note(row.plan for row in listing.rows if row.plan), style=QUIET)
    page.prose("Each model is planned by itself. Start one with: llamafit serve MODEL", style=QUIET)
    if not has_paths:
        page.prose("For the models in a folder of your own: llamafit list FOLDER", style=QUIET)
        _show_models_file(page, listing)
    _show_notes(page, "Files that go with a model", _companion_notes(listing))
    problems = ((row.model.name, row.problem) for row in listing.rows if row.problem)
    _show_notes(page, "Cannot be used", problems)
    if listing.machine.warnings:
        page.line()
        page.warnings(listing.machine.warnings)


def _show_models_file(page: Page, listing: Listing) -> None:
    if listing.models_file:
        indent = 2 if listing.rows else 0
        page.prose(f"Your names for models go in {listing.models_file}", indent, QUIET)


def _row(row: ListedPlan) -> list[Cell]:
    model, plan, _ = row
    if not plan:
        return [model.name, "", styled("cannot be used", BAD), "", "", ""]
    size = format_size(plan.inputs.model.size_bytes)
    return [model.name, size, where_cell(plan), context_cell(plan), *speed_cells(plan)]


def _show_notes(page: Page, heading: str, notes: Iterable[tuple[str, str]]) -> None:
    for index, (name, note) in enumerate(notes):
        if not index:
            page.heading(heading)
        page.prose(f"{name}: {note}")


def _companion_notes(listing: Listing) -> Iterator[tuple[str, str]]:
    for model, _, _ in listing.rows:
        if companions := list(_companions(model)):
            yield model.name, ", ".join(companions)
    for path in listing.strays:
        yield path, "no model of its name is beside it"


def _companions(model: StoredModel) -> Iterator[str]:
    if model.projector:
        yield "a projector"
    for noun, paths in (("draft", model.drafts), ("adapter", model.adapters)):
        if paths:
            yield plural(len(paths), noun)


def listing_object(listing: Listing) -> JsonObject:
    return {
        "models": [_model_object(row) for row in listing.rows],
        "strays": listing.strays,
        "searched": listing.searched,
        "warnings": list(listing.machine.warnings),
    }


def _model_object(row: ListedPlan) -> JsonObject:
    model, plan, problem = row
    fitting = plan if plan and plan.fits else None
    return {
        "name": model.name,
        "path": model.path,
        "source": model.source,
        "bytes": plan.inputs.model.size_bytes if plan else None,
        "fits": fitting is not None,
        "context": fitting.candidate.context if fitting else 0,
        "conversation_context": fitting.conversation_tokens if fitting else 0,
        "slots": fitting.candidate.slots if fitting else 0,
        "spilled": fitting.ram_weight_bytes if fitting else 0,
        "speed": speed_object(fitting) if fitting else None,
        "refusal": shortfall(plan) if plan and not fitting else problem,
        "projector": model.projector,
        "drafts": list(model.drafts),
        "adapters": list(model.adapters),
    }
