"""`llamafit search`."""

import sys

from llamafit.advice.search import search_hub
from llamafit.cli.options import JobCommand
from llamafit.cli.output import refusals_as_json
from llamafit.launch.job import Job
from llamafit.report.as_json import print_json
from llamafit.report.page import Page
from llamafit.report.progress import progress_bar
from llamafit.report.search import search_object, show_search


def search(job: Job, words: list[str]) -> int:
    """Find a model on Hugging Face, and the quant of it to take.

    With no WORDS it shows the trending ones."""
    with refusals_as_json(job, {"models": []}), progress_bar("", job.options.quiet) as on_progress:
        result = search_hub(job, words, on_progress)
    if job.options.json:
        print_json(search_object(result))
    else:
        show_search(Page(sys.stdout), result)
    return 0


COMMAND = JobCommand(
    search,
    usage="[WORDS...] [LLAMA-SERVER FLAGS]",
    unlisted=["--no-probe", "--force", "--dry-run", "--details"],
)
