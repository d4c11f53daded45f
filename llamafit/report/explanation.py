"""The screen of `explain`: the answer, the table, the reasons, the alternatives and the command.

Without --details it fits on one screen: parts are left out, the least useful first, until it does.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llamafit.launch.explanation import Explanation
from llamafit.launch.job import Job
from llamafit.planner.plan import Plan
from llamafit.report.details import show_details
from llamafit.report.flags import FlagLine, changed_flags, show_flags
from llamafit.report.headline import show_headline
from llamafit.report.offers import show_faster, show_shortfall, show_ways_to_fit
from llamafit.report.page import QUIET, Page, first_that_fits
from llamafit.report.reasons import without_comparison
from llamafit.report.speeds import estimate_note, show_other_contexts
from llamafit.report.table import show_table


@dataclass(frozen=True)
class _Parts:
    """What is shown of the parts that can be left out."""

    flags: list[FlagLine]
    contexts: list[Plan]
    alternatives: int  # how many offers, or suggestions
    has_all_flags: bool = True
    has_command: bool = True


def show_explanation(page: Page, job: Job, explanation: Explanation) -> None:
    plan, found = explanation.planned.plan, explanation.alternatives
    count = max(len(found.offers), len(found.suggestions))
    if job.options.details:
        _show(job, explanation, _Parts([], [], count), page)
        return
    flags = [] if plan.is_refused else changed_flags(plan)
    everything = _Parts(flags, explanation.other_contexts, count)
    show = first_that_fits(partial(_show, job, explanation, p) for p in _ever_shorter(everything))
    show(page)


def _ever_shorter(parts: _Parts) -> Iterator[_Parts]:
    """Each step takes more away from the last."""
    yield parts
    parts = replace(parts, contexts=parts.contexts[-3:])
    yield parts
    for index in reversed(range(len(parts.flags))):
        flags = parts.flags.copy()
        flags[index] = flags[index]._replace(reason=without_comparison(flags[index].reason))
        parts = replace(parts, flags=flags)
        yield parts
    tradeoffs = [flag for flag in parts.flags if flag.gave_something_up]
    parts = replace(parts, flags=tradeoffs, has_all_flags=tradeoffs == parts.flags)
    yield parts
    parts = replace(parts, contexts=[])
    yield parts
    while parts.alternatives > 1:
        parts = replace(parts, alternatives=parts.alternatives - 1)
        yield parts
    while parts.flags:
        parts = replace(parts, flags=parts.flags[:-1], has_all_flags=False)
        yield parts
    yield replace(parts, has_command=False)
    yield replace(parts, has_command=False, alternatives=0)


def _show(job: Job, explanation: Explanation, parts: _Parts, page: Page) -> None:
    (plan, _, warnings), found = explanation.planned, explanation.alternatives
    count, details = parts.alternatives, job.options.details
    found = found._replace(suggestions=found.suggestions[:count], offers=found.offers[:count])
    show_headline(page, plan)
    if plan.is_refused:
        show_shortfall(page, plan)
    show_table(page, plan, details)
    if warnings:
        page.line()
        page.warnings(warnings)
    if details:
        show_details(page, explanation)
    if plan.is_refused:
        show_ways_to_fit(page, found)
        return
    show_flags(page, parts.flags, parts.has_all_flags)
    show_other_contexts(page, parts.contexts)
    show_faster(page, plan, found)
    if parts.has_command:
        _show_command(page, job, explanation)
    if not details:
        page.line()
        note = estimate_note(plan, explanation.depth_speeds)
        page.prose(f"{note} --details has the rest.", 0, QUIET)


def _show_command(page: Page, job: Job, explanation: Explanation) -> None:
    plan, command, _ = explanation.planned
    page.heading("Command (llama-server has checked its memory)" if plan.measured else "Command")
    # On Windows a bare name may find another server in the current folder, or none.
    if not job.options.server and sys.platform != "win32":
        command = replace(command, program=(Path(command.program[0]).stem, *command.program[1:]))
    page.command(command.for_shell())
