"""`llamafit check`."""

import contextlib
import sys
from collections.abc import Callable

from llamafit.advice.advise import advise
from llamafit.cli.options import JobCommand
from llamafit.cli.output import announce_trial, print_launch, refusals_as_json
from llamafit.errors import DoesNotFitError, LlamafitError
from llamafit.launch.job import Job
from llamafit.launch.restart import wait_for_ending_servers
from llamafit.launch.steps import ModelLaunch
from llamafit.measure.check import run_check
from llamafit.report.as_json import JsonObject, plan_object, print_json
from llamafit.report.check import check_object, show_check
from llamafit.report.page import Page
from llamafit.report.progress import progress_bar
from llamafit.units import MIB

_NOT_RUN: JsonObject = {
    "held": False,
    "measured": {},
    "failure": None,
    "margin_needed": None,
    "ram_needed": None,
    "untested": [],
    "learnt": [],
}


def check(job: Job) -> int:
    """Drive the server to its peak memory, and check the plan."""
    wait_for_ending_servers(job)
    with refusals_as_json(job, _NOT_RUN):
        launch, result = run_check(job, _Observer(job))
    if result is None:
        return print_launch("check", launch, _NOT_RUN)
    if job.options.json:
        print_json(plan_object(advise(launch, "check", alternatives=True)) | check_object(result))
    else:
        show_check(Page(sys.stdout), result)
    if result.failure and not result.out_of_memory:
        return LlamafitError.status
    return 0 if result.passed else DoesNotFitError.status


class _Observer:
    def __init__(self, job: Job) -> None:
        self.job = job

    def started(self, launch: ModelLaunch) -> None:
        announce_trial(launch)

    def retrying(self, margin_bytes: int) -> None:
        if not self.job.options.quiet:
            Page(sys.stderr).prose(f"Out of memory. Trying --margin {margin_bytes // MIB}M.", 0)

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        return progress_bar("Loading the model", self.job.options.quiet)


COMMAND = JobCommand(check, starts_server=True)
