"""`llamafit flags`."""

from typing import Annotated, Literal

import typer

from llamafit.cli.options import job_command, job_of
from llamafit.cli.output import PlanPrinter, print_lines, refusals_as_json
from llamafit.core.errors import InputError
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
    with refusals_as_json(job):
        planned = plan_job(job)
    if tool != "server":
        planned = for_tool(tool, job, planned)
    if unset := planned.command.unset:
        planned.warnings.append(f"Run llama-{tool} without {', '.join(unset)} in its environment.")
    status = PlanPrinter("flags", job, planned).conclude(table=False)
    if status == 0 and not (job.options.json or job.options.dry_run):
        arguments = planned.command.argv(secrets=True)[len(planned.command.program) :]
        if any("\n" in argument for argument in arguments):
            raise InputError("an argument has a line break, so it cannot be one line. Use --json.")
        print_lines(arguments)
    return status
