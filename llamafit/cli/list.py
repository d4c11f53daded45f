"""`llamafit list`."""

import sys

import typer

from llamafit.cli.options import job_command, job_of, paths_of
from llamafit.multi.library import list_plans
from llamafit.report.as_json import print_json
from llamafit.report.listing import listing_object, show_listing
from llamafit.report.page import Page
from llamafit.report.progress import progress_when_slow

app = typer.Typer()


@job_command(
    app,
    name="list",
    usage="[PATH...] [LLAMA-SERVER FLAGS]",
    unlisted=["--no-probe", "--force", "--dry-run"],
)
def list_models(context: typer.Context) -> int:
    """Show every model on this machine, and how it would run.

    With no PATH it reads the Hugging Face cache, LM Studio's folder and Ollama's store."""
    job = job_of(context)
    with progress_when_slow(job.options.quiet) as on_progress:
        listing = list_plans(job, paths_of(context), on_progress)
    if job.options.json:
        print_json(listing_object(listing))
    else:
        show_listing(Page(sys.stdout), listing)
    return 0
