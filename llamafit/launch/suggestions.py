"""When nothing fits: the user's command again, each time with a change that would."""

from typing import NamedTuple

from llamafit.launch.job import Job
from llamafit.planner.alternatives import WayOut, ways_out
from llamafit.planner.plan import Plan
from llamafit.planner.summary import where
from llamafit.server import flags
from llamafit.server.command import without_variables, words_of


class Suggestion(NamedTuple):
    why: str
    argv: list[str]


def suggestions(job: Job, plan: Plan, command: str) -> list[Suggestion]:
    """`command` is the word after `llamafit` in each."""
    found = []
    for way in [] if plan.fits else ways_out(plan):
        dropped = {setting for setting, value in way.changes.items() if value is None}
        # No command line can take back what a config file sets.
        if not any(a.origin == "config" and a.key in dropped for a in job.arguments):
            found.append(Suggestion(f"{way.why} ({where(way.plan)})", _changed(job, way, command)))
    return found


def _changed(job: Job, way: WayOut, command: str) -> list[str]:
    changes = way.changes
    stale = {name for name, _ in way.options}
    if "placement.gpu_only" in changes:
        stale.add("--gpu-only")
    kept = [argument for argument in job.line_arguments if argument.key not in changes]
    argv = ["llamafit", command, *words_of(kept)]
    argv += [word for group in job.options.typed if group[0] not in stale for word in group]
    argv += [word for option in way.options for word in option]
    for key, value in changes.items():
        if value is not None:
            argv += [flags.USUAL_NAMES[key], str(value)]
    variables = [a.variable for a in job.arguments if a.variable and a.key in changes]
    if "placement.gpu_only" in changes and job.environment.get("LLAMAFIT_GPU_ONLY"):
        variables.append("LLAMAFIT_GPU_ONLY")
    return without_variables(variables, argv)
