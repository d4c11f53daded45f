"""`llamafit explain`."""

import sys

from llamafit.advice.quants import compare_quants, names_no_quant
from llamafit.cli.launching import make_launch
from llamafit.cli.options import JobCommand
from llamafit.cli.output import print_launch, refusals_as_json, show_what_machine_can_run
from llamafit.errors import DoesNotFitError
from llamafit.launch.job import Job
from llamafit.multi.models_file import use_models_file
from llamafit.report.as_json import machine_object, print_json
from llamafit.report.page import Page
from llamafit.report.quants import quant_object, show_quants
from llamafit.report.status_json import server_object
from llamafit.status.servers import read_launches, running_or_last
from llamafit.text import plural


def explain(job: Job) -> int:
    """Show how a model would run, or what this machine can run."""
    if not (job.names_model or job.names_router or job.line_arguments):
        with refusals_as_json(job, {"servers": []}):
            _explain_machine(job)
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


def _explain_machine(job: Job) -> None:
    servers = [] if job.options.pretend or job.options.alone else running_or_last(read_launches())
    if job.options.json:
        machine = {} if servers else machine_object(job.machine_file())
        print_json({"servers": [server_object(server) for server in servers], **machine})
        return
    page, running = Page(sys.stdout), sum(server.is_running for server in servers)
    if running:
        count = plural(running, "running server")
        page.prose(f"This leaves room for {count}, which `llamafit status` shows.", 0)
        page.line()
    show_what_machine_can_run(page, job)


COMMAND = JobCommand(explain, usage="[MODEL] [LLAMA-SERVER FLAGS]")
