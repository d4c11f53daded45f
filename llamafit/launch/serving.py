"""Plans a server, claims its memory among the other servers, and becomes it."""

import os
from typing import NamedTuple, NoReturn

from llamafit.core import store
from llamafit.launch.download import fetch
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, plan_launch
from llamafit.launch.record import record
from llamafit.server import process
from llamafit.server.command import Command, build_command


class UnplannedLaunch(NamedTuple):
    """A line that goes to the server as it is."""

    command: Command
    warnings: list[str]


def unplanned_launch(job: Job, stands_in: bool = False) -> UnplannedLaunch | None:
    """For a question such as --version, or for --force with a line that cannot be planned.

    Where llamafit `stands_in` for llama-server, its caller has no way to give --force.
    """
    if job.is_question:
        warnings = []
    elif (job.options.force or stands_in) and (why := job.why_unplannable()):
        warnings = [f"Starting with no plan: {why}."]
    else:
        return None
    return UnplannedLaunch(build_command(job.server().program, job.build, job.arguments), warnings)


def plan_and_claim(job: Job) -> PlannedLaunch:
    """The claim is in this process's name, which the server takes over."""
    files = fetch(job)
    if isinstance(files, PlannedLaunch):
        return files
    if job.options.dry_run:
        return plan_launch(job, files)
    with store.launch_lock():
        planned = plan_launch(job, files)
        if planned.may_start(job):
            record(planned, os.getpid())
    return planned


def become_server(job: Job, command: Command) -> NoReturn:
    process.become(command.argv(secrets=True), command.environment(job.environment))
