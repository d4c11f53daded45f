"""When nothing fits: what is short, and commands that would fit."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from llamafit.planner.alternatives import WayOut, ways_out
from llamafit.planner.plan import Plan
from llamafit.report import words
from llamafit.report.page import BAD, Page
from llamafit.server import flags
from llamafit.server.arguments import Argument
from llamafit.server.command import without_variables, words_of

_OWN = {"gpu_only": "--gpu-only", "ram_gib": "--ram"}


class Invocation(NamedTuple):
    """What was typed, to be repeated with a change."""

    command: str
    arguments: Sequence[Argument]
    own: Sequence[tuple[str, ...]]


class Suggestion(NamedTuple):
    why: str
    argv: list[str]


def suggestions(plan: Plan, invocation: Invocation) -> list[Suggestion]:
    found = []
    for way in ways_out(plan):
        dropped = [a for a in invocation.arguments if way.changes.get(a.key or "", 0) is None]
        if all(argument.origin != "config" for argument in dropped):
            why = f"{way.why} ({words.where(way.plan)})"
            found.append(Suggestion(why, _changed(invocation, way)))
    return found


def _changed(invocation: Invocation, way: WayOut) -> list[str]:
    changes = way.changes
    stale = {_OWN[key] for key in changes if key in _OWN}
    kept = [a for a in invocation.arguments if a.origin == "line" and a.key not in changes]
    argv = ["llamafit", invocation.command, *words_of(kept)]
    argv += [word for group in invocation.own if group[0] not in stale for word in group]
    for key, value in changes.items():
        if value is not None:
            argv += ["--ram", f"{value}G"] if key in _OWN else [flags.USUAL_NAMES[key], str(value)]
    variables = [a.variable for a in invocation.arguments if a.variable and a.key in changes]
    if "gpu_only" in changes and os.environ.get("LLAMAFIT_GPU_ONLY"):
        variables.append("LLAMAFIT_GPU_ONLY")
    return without_variables(variables, argv)


def show_refusal(page: Page, plan: Plan, found: Sequence[Suggestion]) -> None:
    page.line()
    page.prose(f"Does not fit. {words.shortfall(plan)}", 0, BAD)
    if found:
        page.heading("These would fit")
    for why, argv in found:
        page.prose(f"{why}:")
        page.command(argv, 4)
    page.line()
    page.prose("Or take a smaller quant, free some memory, or start it anyway with --force.")
