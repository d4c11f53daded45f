"""`llamafit explain`."""

import contextlib
import sys

from llamafit.advice.largest_models import what_machine_can_run
from llamafit.advice.quants import compare_quants, names_no_quant
from llamafit.cli.launching import make_launch
from llamafit.cli.options import JobCommand
from llamafit.cli.output import print_launch, refusals_as_json, show_what_machine_can_run
from llamafit.errors import DoesNotFitError, LlamafitError
from llamafit.launch.job import Job
from llamafit.launch.record import server_statuses
from llamafit.multi.models_file import use_models_file
from llamafit.report.as_json import machine_object, print_json
from llamafit.report.largest_models import show_largest_models, show_next_steps
from llamafit.report.page import Page
from llamafit.report.quants import quant_object, show_quants
from llamafit.report.servers import server_object, show_servers


def explain(job: Job) -> int:
    """Show how a model would run, or what this machine can run."""
    if not (job.names_model or job.names_router or job.line_arguments):
        with refusals_as_json(job, {"servers": []}):
            _explain_servers(job)
        return 0
    if names_no_quant(job):
        return _explain_quants(job)
    return print_launch("explain", make_launch("explain", use_models_file(job)))


def _explain_quants(job: Job) -> int:
    with refusals_as_json(job, {"quants": []}):
        comparison = compare_quants(job)
    if job.options.json or job.options.quiet or job.options.dry_run:
        quants = [quant_object(quant, comparison.best) for quant in comparison.quants]
        return print_launch("explain", comparison.launch, {"quants": quants})
    show_quants(Page(sys.stdout), comparison)
    return 0 if comparison.best else DoesNotFitError.status


def _explain_servers(job: Job) -> None:
    statuses = [] if job.options.pretend or job.options.alone else server_statuses()
    if job.options.json:
        machine = {} if statuses else machine_object(job.machine_file())
        print_json({"servers": [server_object(status) for status in statuses], **machine})
        return
    page = Page(sys.stdout)
    if not statuses:
        show_what_machine_can_run(page, job)
        return
    show_servers(page, statuses)
    page.line()
    with contextlib.suppress(LlamafitError):  # a broken server must not hide how the last one ended
        is_running = any(status.used_bytes is not None for status in statuses)
        show_largest_models(
            page, what_machine_can_run(job, job.machine()), beside_servers=is_running
        )
        show_next_steps(page)


COMMAND = JobCommand(explain, usage="[MODEL] [LLAMA-SERVER FLAGS]")
