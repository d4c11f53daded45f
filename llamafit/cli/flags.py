"""`llamafit flags`."""

from dataclasses import replace
from typing import Annotated, Literal

import typer

from llamafit.cli.launching import make_launch
from llamafit.cli.options import JobCommand
from llamafit.cli.output import print_launch, refusals_as_json
from llamafit.errors import CannotPlanError
from llamafit.launch.job import Job
from llamafit.launch.other_tools import translate_for_tool
from llamafit.launch.restart import wait_for_ending_servers
from llamafit.launch.start import Launch, environment_warnings, unplanned_launch
from llamafit.launch.steps import plan_launch
from llamafit.multi.models_file import use_models_file


def flags(
    job: Job,
    tool: Annotated[
        Literal["server", "bench", "cli"],
        typer.Option("--for", help="Print the flags for llama-server, llama-bench or llama-cli."),
    ] = "server",
) -> int:
    """Print the server's arguments, one per line."""
    wait_for_ending_servers(job)
    launch = _launch_for(tool, replace(job, may_hide_cards=False))
    launch = launch.add_warnings(*environment_warnings(launch.command, f"llama-{tool}"))
    return print_launch("flags", launch)


def _launch_for(tool: str, job: Job) -> Launch:
    if tool != "server":
        with refusals_as_json(job):
            return translate_for_tool(tool, plan_launch(job))
    job = use_models_file(job)
    try:
        return make_launch("flags", job)
    except CannotPlanError as error:
        if not job.found.has_program:
            raise
        return unplanned_launch(job, error.why)


COMMAND = JobCommand(
    flags,
    own_options={"--for": 1},
    unlisted=["--details", "--quiet"],
    needs_server=True,
    passes_on=True,
)
