"""`llamafit serve`."""

import sys

from llamafit.cli.options import JobCommand
from llamafit.cli.output import PlanPrinter, print_command, refusals_as_json
from llamafit.launch.job import Job
from llamafit.launch.serve import (
    UnplannedLaunch,
    become_server,
    plan_and_reserve,
    require_free_port,
    unplanned_launch,
)
from llamafit.llamacpp.build import is_named_as_server
from llamafit.report.as_json import planless, print_json
from llamafit.report.page import Page
from llamafit.report.warnings import warning_texts


def serve(job: Job) -> int:
    """Plan, print the table on stderr, and become llama-server."""
    require_free_port(job)
    if not job.names_model:
        from llamafit.cli.router import run_router  # a single model does not pay for its imports

        if (status := run_router("serve", job)) is not None:
            return status
    stands_in = is_named_as_server(sys.argv[0])
    if unplanned := unplanned_launch(job, stands_in):
        _print_unplanned(job, unplanned)
        command, status = unplanned.command, 0
    else:
        with refusals_as_json(job):
            planned = plan_and_reserve(job)
        command, status = planned.command, PlanPrinter("serve", job, planned).conclude()
    if status == 0 and not job.options.dry_run:
        become_server(job, command)
    return status


def _print_unplanned(job: Job, unplanned: UnplannedLaunch) -> None:
    command, warnings = unplanned
    Page(sys.stderr).warnings(warnings)
    if job.options.json:
        argv = command.argv(secrets=job.options.dry_run)
        print_json(planless(fits=None, argv=argv, warnings=warning_texts(warnings)))
    elif job.options.dry_run:
        print_command(command)


COMMAND = JobCommand(serve, starts_server=True)
