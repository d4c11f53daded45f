"""The quants of a repository side by side."""

from collections.abc import Sequence

from llamafit.launch.quants import Quant, QuantComparison
from llamafit.planner.largest_models import LargestModels
from llamafit.planner.plan import where
from llamafit.report import words
from llamafit.report.as_json import JsonObject
from llamafit.report.cells import context_cell
from llamafit.report.largest_models import smaller_model_text
from llamafit.report.page import BAD, CAUTION, GOOD, HEADING, QUIET, Page, styled, titles
from llamafit.report.warnings import shortfall
from llamafit.shell import ShellCommand
from llamafit.units import format_size


def show_quants(page: Page, comparison: QuantComparison, smaller: LargestModels | None) -> None:
    _show_table(page, comparison.repo, comparison.quants, comparison.best)
    page.warnings(comparison.planned.warnings)
    other_model = smaller_model_text(smaller) if smaller else ""
    if not comparison.best:
        tag, _, plan = comparison.quants[0]
        page.line()
        page.prose(f"No quant fits. With {tag}: {shortfall(plan)}", 0, BAD)
        if other_model:
            page.prose(other_model, 0)
        return
    if other_model:
        page.line()
        page.prose(f"{comparison.best.tag} would be slow. {other_model}", 0, CAUTION)
    page.heading("Command")
    page.command(ShellCommand(comparison.serve_command))


def _show_table(page: Page, repo: str, quants: Sequence[Quant], best: Quant | None) -> None:
    fitting = [quant.plan for quant in quants if quant.plan.fits]
    absolute = all(plan.speed.is_absolute for plan in fitting)
    best_s = min((plan.speed.turn_seconds for plan in fitting), default=0)
    page.prose(repo, 0, HEADING)
    page.line()
    rows = [titles("  Quant", "Size", "Where", "Context", "Speed")]
    for quant in quants:
        plan = quant.plan
        cells = [
            f"{'*' if quant is best else ' '} {quant.tag}",
            format_size(plan.inputs.model.size_bytes),
        ]
        cells.append(f"{where(plan)}, paging" if plan.paged_bytes else where(plan))
        if plan.fits:
            cells += [context_cell(plan), words.speed(plan, best_s, absolute)]
            style = GOOD if plan.fully_offloaded and not plan.paged_bytes else CAUTION
        else:
            cells, style = [*cells, "", ""], QUIET
        if quant is best:
            style += f" {HEADING}"
        rows.append([styled(cell, style) for cell in cells])
    page.table(rows, "<><>")
    if best:
        page.prose(
            f"* the best balance of quality and speed; {words.speed_legend(absolute)}", style=QUIET
        )


def quant_object(quant: Quant, best: Quant | None) -> JsonObject:
    plan = quant.plan
    return {
        "quant": quant.tag,
        "file": quant.path,
        "bytes": plan.inputs.model.size_bytes,
        "fits": plan.fits,
        "best": quant is best,
        "spilled": plan.ram_weight_bytes,
        "context": plan.context,
        "conversation_context": plan.conversation_tokens,
        "tokens_per_second": words.tokens_per_second(plan),
    }
