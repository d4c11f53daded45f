"""`llamafit check`."""

import contextlib
import sys
from collections.abc import Callable

from llamafit.cli.options import JobCommand
from llamafit.cli.output import PlanPrinter, refusals_as_json
from llamafit.errors import DoesNotFitError, LlamafitError
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.measure.check import run_check
from llamafit.report.as_json import print_json
from llamafit.report.check import check_object, show_check
from llamafit.report.page import Page
from llamafit.report.progress import progress_bar
from llamafit.units import MIB


def check(job: Job) -> int:
    """Drive the server to its peak memory, and check the plan."""
    with refusals_as_json(job):
        planned, result = run_check(job, _Observer(job))
    printer = PlanPrinter("check", job, planned)
    if result is None:
        return printer.conclude()
    if job.options.json:
        print_json(printer.json_object() | check_object(result))
    else:
        show_check(Page(sys.stdout), result)
    if result.failure and not result.out_of_memory:
        return LlamafitError.status
    return 0 if result.passed else DoesNotFitError.status


class _Observer:
    def __init__(self, job: Job) -> None:
        self.job = job

    def started(self, planned: PlannedLaunch) -> None:
        PlanPrinter("check", self.job, planned).announce()

    def retrying(self, margin_bytes: int) -> None:
        if not self.job.options.quiet:
            Page(sys.stderr).prose(f"Out of memory. Trying --margin {margin_bytes // MIB}M.", 0)

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        return progress_bar("Loading the model", self.job.options.quiet)


COMMAND = JobCommand(check, starts_server=True)
