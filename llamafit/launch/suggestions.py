"""When nothing fits: the user's command again, each time with a change that would."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llamafit.core.shell import ShellCommand, without_variables
from llamafit.launch.job import Job
from llamafit.planner.alternatives import ways_out
from llamafit.planner.plan import Plan
from llamafit.planner.summary import where
from llamafit.server import flags
from llamafit.server.command import words_of


class Suggestion(NamedTuple):
    why: str
    command: ShellCommand


def suggestions(job: Job, plan: Plan, command: str) -> list[Suggestion]:
    """`command` is the word after `llamafit` in each."""
    found = []
    for way in [] if plan.fits else ways_out(plan):
        if is_possible(job, way.changes):
            changed = changed_command(job, command, way.changes, way.options)
            found.append(Suggestion(f"{way.why} ({where(way.plan)})", changed))
    return found


def is_possible(job: Job, changes: Mapping[str, Any]) -> bool:
    """No command line can take back what a config file sets."""
    dropped = {setting for setting, value in changes.items() if value is None}
    return not any(a.origin == "config" and a.key in dropped for a in job.arguments)


def changed_command(
    job: Job, command: str, changes: Mapping[str, Any], options: Sequence[tuple[str, str]] = ()
) -> ShellCommand:
    """The user's command with these settings of the Request, and these of llamafit's options."""
    stale = {name for name, _ in options}
    if "placement.gpu_only" in changes:
        stale.add("--gpu-only")
    kept = [argument for argument in job.line_arguments if argument.key not in changes]
    argv = ["llamafit", command, *words_of(kept)]
    argv += [word for group in job.options.typed if group[0] not in stale for word in group]
    argv += [word for option in options for word in option]
    for key, value in changes.items():
        if value is not None:
            text = ",".join(value) if isinstance(value, tuple) else str(value)
            argv += [flags.USUAL_NAMES[key], text]
    variables = [a.variable for a in job.arguments if a.variable and a.key in changes]
    if "placement.gpu_only" in changes and job.environment.get("LLAMAFIT_GPU_ONLY"):
        variables.append("LLAMAFIT_GPU_ONLY")
    return without_variables(variables, argv)
