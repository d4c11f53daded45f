"""`llamafit serve`."""

from llamafit.cli.options import JobCommand
from llamafit.cli.output import PlanPrinter, announce_address, print_unplanned, refusals_as_json
from llamafit.cli.router import run_router
from llamafit.errors import CannotPlanError, DoesNotFitError, InputError, LlamafitError, OptionError
from llamafit.launch.job import Job
from llamafit.launch.serve import become_server, plan_and_reserve, require_free_port
from llamafit.launch.unplanned import unplanned_launch


def serve(job: Job) -> int:
    """Work out the best flags for a model, and start llama-server."""
    require_free_port(job)
    why = None
    if not job.only_prints:
        try:
            return _serve_with_plan(job)
        except LlamafitError as error:
            if not _may_start_unplanned(job, error):
                raise
            why = error.why if isinstance(error, CannotPlanError) else str(error)
    unplanned = unplanned_launch(job, why)
    print_unplanned(job, unplanned, is_runnable=job.options.dry_run)
    if not job.options.dry_run:
        announce_address(job)
        become_server(job, unplanned.command)
    return 0


def _serve_with_plan(job: Job) -> int:
    if not job.names_model and (status := run_router("serve", job)) is not None:
        return status
    with refusals_as_json(job):
        planned = plan_and_reserve(job)
    status = PlanPrinter("serve", job, planned).conclude()
    if status == 0 and not job.options.dry_run:
        announce_address(job)
        become_server(job, planned.command)
    return status


def _may_start_unplanned(job: Job, error: LlamafitError) -> bool:
    if isinstance(error, CannotPlanError):
        return True
    if isinstance(error, OptionError):
        return False
    if job.is_link:
        return not isinstance(error, DoesNotFitError)
    return job.options.force and isinstance(error, InputError) and not job.names_model


COMMAND = JobCommand(serve, starts_server=True, passes_on=True)
