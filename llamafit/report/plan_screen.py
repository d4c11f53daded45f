"""The screen of a plan: the answer, the table, the reasons, the alternatives and the command.

`explain` shows the most. Without --details it fits on one screen: parts are left out, the least
useful first, until it does.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llamafit.advice.advise import Advice
from llamafit.launch.steps import ModelLaunch
from llamafit.planner.plan import Importance, Plan
from llamafit.report.alternatives import show_faster, show_ways_to_fit
from llamafit.report.flags import FlagLine, detailed_lines, short_lines, show_flags
from llamafit.report.headline import show_headline
from llamafit.report.layers import show_layers
from llamafit.report.page import BAD, QUIET, Page, first_that_fits
from llamafit.report.speeds import estimate_note, show_grid, show_other_contexts, show_speed
from llamafit.report.table import show_ram_sizes, show_table


@dataclass(frozen=True)
class _Parts:
    """What is shown of the parts that can be left out."""

    flags: list[FlagLine]
    contexts: Sequence[Plan]
    alternatives: int  # how many offers, or suggestions
    has_all_flags: bool = True
    has_command: bool = True
    has_ram_sizes: bool = True


def show_plan(page: Page, advice: Advice, is_explanation: bool, is_forced: bool = False) -> None:
    """With `is_forced`, a plan that does not fit is about to be started all the same."""
    plan, details = advice.launch.plan, advice.launch.job.options.details
    parts = _Parts(
        detailed_lines(advice) if details else short_lines(plan),
        advice.other_contexts,
        alternatives=max(len(advice.offers), len(advice.suggestions)),
        has_command=is_explanation,
        has_ram_sizes=is_explanation or details,
    )
    show = partial(_show, advice, is_forced)
    if details:
        show(parts, page)
    elif is_explanation:
        first_that_fits(partial(show, shorter) for shorter in _ever_shorter(parts))(page)
    else:
        show(_with_flags_from(Importance.SURPRISING, parts), page)


def show_faults(page: Page, advice: Advice, is_forced: bool) -> None:
    """In place of the screen, show only the warnings, and a refusal with its ways out."""
    page.warnings(_warnings(advice, is_forced))
    if advice.refusal and not is_forced:
        page.prose(f"Does not fit. {advice.refusal}", 0, BAD)
        show_ways_to_fit(page, advice, len(advice.suggestions))


def _warnings(advice: Advice, is_forced: bool) -> list[str]:
    if is_forced:
        return [*advice.warnings, f"Going on by --force, though it does not fit. {advice.refusal}"]
    return advice.warnings


def _with_flags_from(least: Importance, parts: _Parts) -> _Parts:
    flags = [flag for flag in parts.flags if flag.importance >= least]
    return replace(parts, flags=flags, has_all_flags=flags == parts.flags)


def _ever_shorter(parts: _Parts) -> Iterator[_Parts]:
    """Each step takes more away from the last."""
    yield parts
    parts = replace(parts, contexts=parts.contexts[-3:])
    yield parts
    parts = replace(parts, has_ram_sizes=False)
    yield parts
    parts = _with_flags_from(Importance.TRADEOFF, parts)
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


def _show(advice: Advice, is_forced: bool, parts: _Parts, page: Page) -> None:
    plan, details = advice.launch.plan, advice.launch.job.options.details
    is_stopped = plan.is_refused and not is_forced
    show_headline(page, plan)
    if is_stopped:
        page.prose(f"Does not fit. {advice.refusal}", 0, BAD)
    show_table(page, plan, details)
    if parts.has_ram_sizes and advice.ram_sizes:
        show_ram_sizes(page, advice.ram_sizes, details)
    if warnings := _warnings(advice, is_forced):
        page.line()
        page.warnings(warnings)
    if is_stopped:
        show_grid(page, plan, advice.grid)
        show_ways_to_fit(page, advice, parts.alternatives)
        return
    if details and plan.placement.devices:
        show_layers(page, plan)
    show_flags(page, parts.flags, parts.has_all_flags)
    show_other_contexts(page, parts.contexts)
    show_grid(page, plan, advice.grid)
    if details and advice.depth_speeds:
        show_speed(page, plan, advice.depth_speeds)
    show_faster(page, advice, parts.alternatives)
    if parts.has_command:
        _show_command(page, advice.launch)
    if advice.depth_speeds and not details:
        page.line()
        page.prose(f"{estimate_note(plan, advice.depth_speeds)} --details has the rest.", 0, QUIET)


def _show_command(page: Page, launch: ModelLaunch) -> None:
    command = launch.command
    is_checked = launch.plan.measured
    page.heading("Command (llama-server has checked its memory)" if is_checked else "Command")
    # On Windows a bare name may find another server in the current folder, or none.
    if not launch.job.options.server and sys.platform != "win32":
        command = replace(command, program=(Path(command.program[0]).stem, *command.program[1:]))
    page.command(command.for_shell())
