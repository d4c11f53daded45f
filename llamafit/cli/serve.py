"""`llamafit serve`."""

import os
from dataclasses import replace

from llamafit.cli.launching import make_launch
from llamafit.cli.options import JobCommand
from llamafit.cli.output import on_stderr, print_launch
from llamafit.errors import CannotPlanError, DoesNotFitError, InputError, LlamafitError, OptionError
from llamafit.launch.job import Job
from llamafit.launch.learning import learn_and_load_profile
from llamafit.launch.port import require_free_port, server_address
from llamafit.launch.restart import wait_for_ending_servers
from llamafit.launch.start import Launch, become_server, reserve_memory, unplanned_launch
from llamafit.multi.models_file import use_models_file
from llamafit.report.page import HEADING
from llamafit.report.words import starting_text


def serve(job: Job) -> int:
    """Work out the best flags for a model, and start llama-server.

    With no MODEL it starts a router for the sections of models.ini, or else for the models that
    were downloaded."""
    job = use_models_file(job)
    if wait_for_ending_servers(job):
        job = replace(job, profile=learn_and_load_profile(job.options))
    require_free_port(job)
    launch = _launch_with_or_without_plan(job)
    status = print_launch("serve", launch)
    if status != 0 or job.options.dry_run:
        return status
    if not (launch.reservations or job.only_prints):  # a plan has its record already
        reserve_memory(launch, os.getpid())
    address = server_address(job)
    if address and not (job.options.quiet or job.options.json):
        with on_stderr() as page:
            page.prose(starting_text(address), 0, HEADING)
    return become_server(launch)


def _launch_with_or_without_plan(job: Job) -> Launch:
    if job.only_prints:
        return unplanned_launch(job, why=None)
    try:
        return make_launch("serve", job)
    except CannotPlanError as error:
        return unplanned_launch(job, error.why)
    except LlamafitError as error:
        if not _may_start_unplanned(job, error):
            raise
        return unplanned_launch(job, str(error))


def _may_start_unplanned(job: Job, error: LlamafitError) -> bool:
    if isinstance(error, OptionError):
        return False
    if job.is_link:
        return not isinstance(error, DoesNotFitError)
    return job.options.force and isinstance(error, InputError) and not job.names_model


COMMAND = JobCommand(
    serve, usage="[MODEL] [LLAMA-SERVER FLAGS]", starts_server=True, passes_on=True
)
