"""`llamafit explain`."""

import contextlib
import sys

from llamafit.cli.options import JobCommand
from llamafit.cli.output import PlanPrinter, refusals_as_json, show_what_machine_can_run
from llamafit.cli.router import run_router
from llamafit.errors import DoesNotFitError, LlamafitError
from llamafit.launch.explanation import explanation_of, models_that_run_well, what_machine_can_run
from llamafit.launch.job import Job
from llamafit.launch.planning import plan_job
from llamafit.launch.quants import compare_quants, names_no_quant
from llamafit.launch.record import server_statuses
from llamafit.report.as_json import machine_object, print_json
from llamafit.report.explanation import show_explanation
from llamafit.report.largest_models import show_largest_models
from llamafit.report.page import Page
from llamafit.report.quants import quant_object, show_quants
from llamafit.report.servers import server_object, show_servers


def explain(job: Job) -> int:
    """Show how a model would run, or what this machine can run."""
    if not (job.names_model or job.names_router or job.line_arguments):
        _explain_servers(job)
        return 0
    if not job.names_model and (status := run_router("explain", job)) is not None:
        return status
    with refusals_as_json(job):
        fits = _explain_quants(job) if names_no_quant(job) else _explain_plan(job)
    return 0 if fits else DoesNotFitError.status


def _explain_plan(job: Job) -> bool:
    planned = plan_job(job)
    printer = PlanPrinter("explain", job, planned)
    if job.options.json:
        print_json(printer.json_object())
    elif job.options.quiet or job.options.dry_run:
        printer.conclude(table=False)
    else:
        show_explanation(Page(sys.stdout), job, explanation_of(job, planned))
    return not planned.plan.is_refused


def _explain_quants(job: Job) -> bool:
    comparison = compare_quants(job)
    printer = PlanPrinter("explain", comparison.job, comparison.planned)
    if job.options.json:
        listed = [quant_object(quant, comparison.best) for quant in comparison.quants]
        print_json(printer.json_object() | {"quants": listed})
    elif job.options.quiet or job.options.dry_run:
        printer.conclude(table=False)
    else:
        show_quants(Page(sys.stdout), comparison, models_that_run_well(comparison))
    return comparison.best is not None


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
        show_largest_models(page, what_machine_can_run(job)[1], beside_servers=is_running)


COMMAND = JobCommand(explain, usage="[MODEL] [LLAMA-SERVER FLAGS]")
