"""`llamafit config`."""

import sys

from llamafit.cli.options import JobCommand
from llamafit.cli.output import refusals_as_json
from llamafit.cli.output_file import OutputFile, write_output
from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.multi.config import llama_swap_config, router_config
from llamafit.report.as_json import JsonObject, json_text
from llamafit.report.multi import NOTHING_TO_SERVE, several_object, show_left_out
from llamafit.report.page import BAD, Page
from llamafit.report.progress import progress_when_slow

_KINDS = {"router": router_config, "llama-swap": llama_swap_config}
_NO_CONFIG: JsonObject = {"models": [], "models_max": None, "config": None, "sets": None}


def config(job: Job, paths: list[str], output: OutputFile = None) -> int:
    """Print a config for llama-server's router, or for llama-swap.

    It has a plan for each model that `llamafit list` shows for the same paths."""
    kind, *paths = paths or [""]
    if kind not in _KINDS:
        raise InputError("config takes `router` or `llama-swap`, and then any folders of models.")
    with refusals_as_json(job, _NO_CONFIG), progress_when_slow(job.options.quiet) as on_progress:
        text, several, warnings, sets = _KINDS[kind](job, paths, on_progress)
    page = Page(sys.stderr)
    show_left_out(page, several.left_out)
    page.warnings(warnings)
    inputs = [job.options.machine or "", *(w for a in job.arguments for w in a.words[1:])]
    if job.options.json:
        config_text = text if several.launches else None
        fields = several_object(several, warnings) | {"config": config_text, "sets": sets}
        write_output(json_text(fields), output if several.launches else None, inputs)
    elif several.launches:
        write_output(text, output, inputs)
    if several.launches:
        return 0
    page.prose(NOTHING_TO_SERVE, 0, BAD)
    return several.refusal_status


COMMAND = JobCommand(
    config,
    own_options={"--output": 1},
    usage="router|llama-swap [PATH...] [LLAMA-SERVER FLAGS]",
    unlisted=["--force", "--dry-run", "--details"],
)
