"""`llamafit explain`."""

import sys

from llamafit.cli.options import JobCommand
from llamafit.cli.output import PlanPrinter, refusals_as_json
from llamafit.errors import DoesNotFitError
from llamafit.launch.alternatives import explanation_of
from llamafit.launch.job import Job
from llamafit.launch.planning import plan_job
from llamafit.launch.quants import compare_quants, names_no_quant
from llamafit.launch.record import server_statuses
from llamafit.report.as_json import machine_object, print_json
from llamafit.report.explanation import show_explanation
from llamafit.report.machine import show_first_steps
from llamafit.report.page import Page
from llamafit.report.quants import quant_object, show_quants
from llamafit.report.servers import server_object, show_servers


def explain(job: Job) -> int:
    """Show a plan with its reasons, or what is running."""
    if not (job.names_model or job.names_router or job.line_arguments):
        _explain_servers(job)
        return 0
    if not job.names_model:
        from llamafit.cli.router import run_router  # a single model does not pay for its imports

        if (status := run_router("explain", job)) is not None:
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
        show_quants(Page(sys.stdout), comparison)
    return comparison.best is not None


def _explain_servers(job: Job) -> None:
    statuses = [] if job.options.pretend or job.options.alone else server_statuses()
    if job.options.json:
        machine = {} if statuses else machine_object(job.machine_file())
        print_json({"servers": [server_object(status) for status in statuses], **machine})
    elif statuses:
        show_servers(Page(sys.stdout), statuses)
    else:
        show_first_steps(Page(sys.stdout), job.machine())


COMMAND = JobCommand(explain, usage="[MODEL] [LLAMA-SERVER FLAGS]")
