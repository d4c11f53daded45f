"""`llamafit flags`."""

from typing import Annotated, Literal

import typer

from llamafit.cli.options import job_command, job_of
from llamafit.cli.output import PlanPrinter, as_router, print_arguments, refusals_as_json
from llamafit.launch.other_tools import for_tool
from llamafit.launch.planning import plan_job

app = typer.Typer()


@job_command(app, unlisted=["--quiet"], needs_server=True)
def flags(
    context: typer.Context,
    tool: Annotated[
        Literal["server", "bench", "cli"],
        typer.Option("--for", help="In the words of llama-server, llama-bench or llama-cli."),
    ] = "server",
) -> int:
    """Print the server's arguments, one per line."""
    job = job_of(context)
    if tool == "server" and (status := as_router("flags", job)) is not None:
        return status
    with refusals_as_json(job):
        planned = plan_job(job)
    if tool != "server":
        planned = for_tool(tool, job, planned)
    if unset := planned.command.unset:
        planned.warnings.append(f"Run llama-{tool} without {', '.join(unset)} in its environment.")
    status = PlanPrinter("flags", job, planned).conclude(table=False)
    if status == 0 and not (job.options.json or job.options.dry_run):
        print_arguments(planned.command)
    return status
