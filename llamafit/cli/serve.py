"""`llamafit serve`."""

import sys

import typer

from llamafit.cli.options import job_command, job_of
from llamafit.cli.output import PlanPrinter, as_router, print_command, refusals_as_json
from llamafit.launch.job import Job
from llamafit.launch.serve import (
    UnplannedLaunch,
    become_server,
    plan_and_reserve,
    require_free_port,
    unplanned_launch,
)
from llamafit.llamacpp.build import SERVER_NAME
from llamafit.report.as_json import planless, print_json
from llamafit.report.page import Page

app = typer.Typer()


@job_command(app, starts_server=True)
def serve(context: typer.Context) -> int:
    """Plan, print the table on stderr, and become llama-server."""
    job = job_of(context)
    require_free_port(job)
    if (status := as_router("serve", job)) is not None:
        return status
    stands_in = context.find_root().info_name == SERVER_NAME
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
        print_json(planless(fits=None, argv=argv, warnings=warnings))
    elif job.options.dry_run:
        print_command(command)
