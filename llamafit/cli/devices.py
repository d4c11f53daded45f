"""`llamafit devices`: the memory that llamafit sees."""

import sys

from llamafit.cli.job import read_job
from llamafit.errors import InputError
from llamafit.report.as_json import machine_object, print_json
from llamafit.report.machine import show_machine
from llamafit.report.page import Page


def run(words: list[str]) -> int:
    job = read_job("devices", words)
    for argument in job.arguments:
        if argument.origin == "line" and argument.key not in ("rpc", "devices"):
            raise InputError(
                "devices takes no model, and of the server's flags only --rpc and --device."
            )
    if job.options.json:
        print_json(machine_object(job.machine()))
    else:
        show_machine(Page(sys.stdout), job.machine())
    return 0
