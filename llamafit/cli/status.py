"""`llamafit status`."""

import contextlib
import sys
import time
from typing import Annotated

import typer

from llamafit.cli.options import JobCommand
from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.llamacpp.settings import Settings
from llamafit.options import OPTIONS
from llamafit.report.as_json import print_json
from llamafit.report.page import Page
from llamafit.report.status import show_status
from llamafit.report.status_json import status_object
from llamafit.status.steps import take_status

_ANSWER_LIMIT_S = 0.35
_WATCH_INTERVAL_S = 2


def status(
    job: Job,
    watch: Annotated[
        bool, typer.Option("--watch", help="Show it again every two seconds, until Ctrl-C.")
    ] = False,
) -> int:
    """Show what your servers really do, and how earlier ones ended.

    For a server with an API key, set LLAMA_API_KEY or give --api-key."""
    keys, page = _api_keys(job), Page(sys.stdout)
    redraws = watch and page.wraps and not job.options.json
    with page.console.screen() if redraws else contextlib.nullcontext():
        while True:
            found = take_status(keys, _WATCH_INTERVAL_S if watch else _ANSWER_LIMIT_S)
            if redraws:
                page.console.clear()
            if job.options.json:
                print_json(status_object(found))
            else:
                show_status(page, found, job.options.details)
            Page(sys.stderr).warnings(found.profile_warnings)
            if not watch:
                return 0
            if not (redraws or job.options.json):
                page.line()
            time.sleep(_WATCH_INTERVAL_S)


def _api_keys(job: Job) -> list[str]:
    """Return each key of the line and the variables. As for the server, commas separate them."""
    if any(argument.setting is not Settings.api_key for argument in job.line_arguments):
        raise InputError("status takes no model, and of the server's flags only --api-key.")
    texts = [argument.value for argument in job.arguments if argument.setting is Settings.api_key]
    keys = (key.strip() for text in reversed(texts) for key in text.split(","))
    return [key for key in dict.fromkeys(keys) if key and "\n" not in key and "\r" not in key]


COMMAND = JobCommand(
    status,
    usage="[--api-key KEY]",
    own_options={"--watch": 0},
    unlisted=[option.name for option in OPTIONS if option.name not in ("--json", "--details")],
    plans=False,
)
