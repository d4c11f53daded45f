"""`llamafit devices`."""

import sys

from llamafit.cli.options import JobCommand
from llamafit.cli.output import refusals_as_json
from llamafit.cli.output_file import OutputFile, write_output
from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.llamacpp.settings import Settings
from llamafit.report.as_json import json_text, machine_object
from llamafit.report.machine import show_machine
from llamafit.report.page import Page


def devices(job: Job, output: OutputFile = None) -> int:
    """Show the memory that llamafit sees.

    With --json or --output it gives the file that --machine reads."""
    if any(a.setting not in (Settings.rpc, Settings.devices) for a in job.line_arguments):
        raise InputError(
            "devices takes no model, and of the server's flags only --rpc and --device."
        )
    if job.options.json or output is not None:
        with refusals_as_json(job, {"devices": [], "measurements": []}):
            text = json_text(machine_object(job.machine_file()))
        write_output(text, output, [job.options.machine or ""])
    else:
        show_machine(Page(sys.stdout), job.machine())
    return 0


COMMAND = JobCommand(
    devices,
    own_options={"--output": 1},
    usage="",
    unlisted=[
        "--turn",
        "--users",
        "--gpu-only",
        "--no-probe",
        "--force",
        "--dry-run",
        "--details",
        "--quiet",
    ],
)
