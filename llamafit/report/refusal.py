"""When nothing fits: what is short, and commands that would fit."""

from collections.abc import Sequence

from llamafit.launch.suggestions import Suggestion
from llamafit.planner.plan import Plan
from llamafit.report import words
from llamafit.report.page import BAD, Page


def show_refusal(page: Page, plan: Plan, found: Sequence[Suggestion]) -> None:
    page.line()
    page.prose(f"Does not fit. {words.shortfall(plan)}", 0, BAD)
    if found:
        page.heading("These would fit")
    for why, command in found:
        page.prose(f"{why}:")
        page.command(command, 4)
    page.line()
    start = "Or take" if found else "Take"
    page.prose(f"{start} a smaller quant, free some memory, or start it anyway with --force.")
