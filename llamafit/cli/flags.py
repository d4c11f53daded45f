"""`llamafit flags`."""

from dataclasses import replace
from typing import Annotated, Literal

import typer

from llamafit.cli.options import JobCommand
from llamafit.cli.output import PlanPrinter, print_arguments, print_unplanned, refusals_as_json
from llamafit.cli.router import run_router
from llamafit.errors import CannotPlanError
from llamafit.launch.job import Job
from llamafit.launch.line_warnings import environment_warnings
from llamafit.launch.other_tools import for_tool
from llamafit.launch.planning import plan_job
from llamafit.launch.unplanned import unplanned_launch


def flags(
    job: Job,
    tool: Annotated[
        Literal["server", "bench", "cli"],
        typer.Option("--for", help="Print the flags for llama-server, llama-bench or llama-cli."),
    ] = "server",
) -> int:
    """Print the server's arguments, one per line."""
    job = replace(job, may_hide_cards=False)
    try:
        return _print_planned(job, tool)
    except CannotPlanError as error:
        if tool != "server" or not job.found.has_program:
            raise
        unplanned = unplanned_launch(job, error.why)
    unplanned.warnings.extend(environment_warnings(unplanned.command, "the server"))
    print_unplanned(job, unplanned, is_runnable=True)
    if not (job.options.json or job.options.dry_run):
        print_arguments(unplanned.command)
    return 0


def _print_planned(job: Job, tool: Literal["server", "bench", "cli"]) -> int:
    if tool == "server" and (status := run_router("flags", job)) is not None:
        return status
    with refusals_as_json(job):
        planned = plan_job(job)
    if tool != "server":
        planned = for_tool(tool, job, planned)
    planned.warnings.extend(environment_warnings(planned.command, f"llama-{tool}"))
    status = PlanPrinter("flags", job, planned).conclude(table=False)
    if status == 0 and not (job.options.json or job.options.dry_run):
        print_arguments(planned.command)
    return status


COMMAND = JobCommand(
    flags,
    own_options={"--for": 1},
    unlisted=["--details", "--quiet"],
    needs_server=True,
    passes_on=True,
)
