"""The quants of a repository side by side."""

from collections.abc import Sequence

from llamafit.planner.quants import Quant
from llamafit.planner.speed import is_known
from llamafit.report import words
from llamafit.report.as_json import Object
from llamafit.report.page import CAUTION, GOOD, HEADING, QUIET, Page, styled, titles
from llamafit.units import format_size, format_tokens


def show_quants(page: Page, repo: str, quants: Sequence[Quant], best: Quant | None) -> None:
    fitting = [quant.plan for quant in quants if quant.plan.fits]
    absolute = all(is_known(plan.placement) for plan in fitting)
    best_s = min((plan.token_s for plan in fitting), default=0)
    page.prose(repo, 0, HEADING)
    page.line()
    rows = [titles("  Quant", "Size", "Where", "Context", "Speed")]
    for quant in quants:
        plan = quant.plan
        cells = [
            f"{'*' if quant is best else ' '} {quant.tag}",
            format_size(plan.setup.model.size_bytes),
        ]
        cells.append(words.where(plan) + ", paging" * bool(plan.paged_bytes))
        if plan.fits:
            cells += [format_tokens(plan.settings.context), words.speed(plan, best_s, absolute)]
            style = GOOD if plan.whole and not plan.paged_bytes else CAUTION
        else:
            cells, style = [*cells, "", ""], QUIET
        rows.append([styled(cell, style + f" {HEADING}" * (quant is best)) for cell in cells])
    page.table(rows, "<><>")
    if best:
        page.prose(f"* the best that fits; {words.speed_legend(absolute)}", style=QUIET)


def quant_object(quant: Quant, best: Quant | None) -> Object:
    plan = quant.plan
    return {
        "quant": quant.tag,
        "file": quant.path,
        "bytes": plan.setup.model.size_bytes,
        "fits": plan.fits,
        "best": quant is best,
        "spilled": plan.spilled_bytes,
        "context": plan.settings.context,
        "tokens_per_second": words.tokens_per_second(plan),
    }
