"""The quants of a repository side by side."""

from collections.abc import Sequence

from llamafit.advice.quants import Quant, QuantComparison, serve_command
from llamafit.launch.wording import shortfall, where
from llamafit.report import words
from llamafit.report.as_json import JsonObject
from llamafit.report.cells import context_cell, where_style
from llamafit.report.page import BAD, CAUTION, HEADING, QUIET, Page, styled, titles
from llamafit.shell import ShellCommand
from llamafit.units import format_size


def show_quants(page: Page, comparison: QuantComparison) -> None:
    _show_table(page, comparison.repo, comparison.quants, comparison.best)
    page.warnings(comparison.launch.warnings)
    other_model = comparison.smaller_model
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
    page.command(ShellCommand(serve_command(comparison.launch.job)))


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
            where(plan).label,
        ]
        if plan.fits:
            cells += [context_cell(plan), words.speed(plan, best_s, absolute)]
            style = where_style(plan)
        else:
            cells, style = [*cells, "", ""], QUIET
        if quant is best:
            style += f" {HEADING}"
        rows.append([styled(cell, style) for cell in cells])
    page.table(rows, "<><>")
    if best:
        page.prose(f"* the one to take; {words.speed_legend(absolute)}", style=QUIET)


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
