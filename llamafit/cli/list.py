"""`llamafit list`."""

import sys

from llamafit.cli.options import JobCommand
from llamafit.cli.output import refusals_as_json
from llamafit.launch.job import Job
from llamafit.multi.library import list_plans
from llamafit.report.as_json import JsonObject, print_json
from llamafit.report.listing import listing_object, show_listing
from llamafit.report.page import Page
from llamafit.report.progress import progress_when_slow

_NO_LISTING: JsonObject = {"models": [], "strays": [], "searched": []}


def list_models(job: Job, paths: list[str]) -> int:
    """Show your models, and how each would run.

    With no PATH it reads models.ini, the folders that it was given before, the Hugging Face cache,
    LM Studio's folder and Ollama's store."""
    with refusals_as_json(job, _NO_LISTING), progress_when_slow(job.options.quiet) as on_progress:
        listing = list_plans(job, paths, on_progress)
    if job.options.json:
        print_json(listing_object(listing))
    else:
        show_listing(Page(sys.stdout), listing, bool(paths))
    return 0


COMMAND = JobCommand(
    list_models,
    usage="[PATH...] [LLAMA-SERVER FLAGS]",
    unlisted=["--no-probe", "--force", "--dry-run", "--details"],
)
