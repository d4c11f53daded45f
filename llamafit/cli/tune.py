"""`llamafit tune`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from llamafit.advice.advise import advise
from llamafit.cli.options import JobCommand
from llamafit.cli.output import announce_trial, print_launch, refusals_as_json
from llamafit.errors import InputError, LlamafitError
from llamafit.launch import profile
from llamafit.launch.job import Job
from llamafit.launch.restart import wait_for_ending_servers
from llamafit.launch.steps import ModelLaunch
from llamafit.measure.tune import run_tune
from llamafit.report.as_json import JsonObject, plan_object, print_json
from llamafit.report.page import Page
from llamafit.report.progress import progress_bar
from llamafit.report.tune import show_tuning, tuning_object

_MOST_MINUTES = 24 * 60
_NOT_RUN: JsonObject = {
    "turn": None,
    "timed_turn": None,
    "candidates": [],
    "learnt": [],
    "saved": False,
}


def tune(
    job: Job,
    minutes: Annotated[
        float, typer.Option(metavar="N", help="Time limit for the measurements.")
    ] = 5,
    forget: Annotated[
        bool, typer.Option("--forget", help="Remove all that llamafit has measured or learnt.")
    ] = False,
) -> int:
    """Time the best plans on the real server, and save the fastest."""
    if forget:
        return _forget(job)
    if not 0 < minutes <= _MOST_MINUTES:
        raise InputError(f"--minutes takes a number above 0 and up to {_MOST_MINUTES}, such as 5.")
    job = job.without_force()  # only what fits is tried
    wait_for_ending_servers(job)
    with refusals_as_json(job, _NOT_RUN):
        launch, tuning = run_tune(job, minutes * 60, _Observer(job))
    if tuning is None:
        return print_launch("tune", launch, _NOT_RUN)
    Page(sys.stderr).warnings(tuning.warnings)
    if job.options.json:
        advice = advise(launch.add_warnings(*tuning.warnings), "tune")
        print_json(plan_object(advice) | tuning_object(tuning))
    else:
        show_tuning(Page(sys.stdout), tuning)
    if tuning.interrupted:
        raise KeyboardInterrupt
    return 0 if tuning.saved else LlamafitError.status


def _forget(job: Job) -> int:
    if job.line_arguments or job.options.dry_run:
        raise InputError("--forget removes the whole profile. Give it no model and no other flag.")
    removed = profile.forget()
    if job.options.json:
        print_json({"forgotten": removed is not None})
    elif not job.options.quiet:
        Page(sys.stdout).prose(f"Removed {removed}." if removed else "Nothing was measured yet.", 0)
    return 0


class _Observer:
    def __init__(self, job: Job) -> None:
        self.job = job

    def waiting(self) -> None:
        Page(sys.stderr).prose("Waiting for another `llamafit tune` to finish.", 0)

    def started(self, launch: ModelLaunch) -> None:
        announce_trial(launch)

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        if self.job.options.quiet or sys.stderr.isatty():
            return progress_bar("Finding the plans that fit", self.job.options.quiet)
        # A log gets a line for each start, since nothing else would show for minutes.
        page = Page(sys.stderr)
        return contextlib.nullcontext(lambda stage, done: page.prose(f"{done:4.0%} {stage}", 0))


COMMAND = JobCommand(
    tune, own_options={"--minutes": 1, "--forget": 0}, starts_server=True, unlisted=["--force"]
)
