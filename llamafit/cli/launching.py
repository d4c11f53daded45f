"""Makes the launch for `serve`, `explain` and `flags`: of one model, or else of a router."""

import contextlib
import sys

from llamafit.cli.output import on_stderr, refusals_as_json, show_what_machine_can_run
from llamafit.errors import CannotPlanError, InputError, LlamafitError
from llamafit.launch.job import Job
from llamafit.launch.start import Launch
from llamafit.launch.steps import plan_and_reserve, plan_launch
from llamafit.multi import router
from llamafit.report.as_json import NO_ROUTER_PLAN
from llamafit.report.multi import show_left_out
from llamafit.report.page import Page
from llamafit.report.progress import progress_when_slow


def make_launch(command: str, job: Job) -> Launch:
    """Plan the job's model or router. For `serve`, also download it and reserve its memory."""
    models = router.router_models(job)
    if models and not models.listed:
        _refuse_empty_router(command, job)
    if models and models.listed:
        with refusals_as_json(job, NO_ROUTER_PLAN):
            return _router_launch(command, job, models)
    with refusals_as_json(job):
        return plan_and_reserve(job) if command == "serve" else plan_launch(job)


def _router_launch(command: str, job: Job, models: router.RouterModels) -> Launch:
    plan = router.plan_and_reserve_router if command == "serve" else router.plan_router
    with progress_when_slow(job.options.quiet) as on_progress:
        launch = plan(job, models, on_progress)
    if job.is_link and not launch.may_start and launch.refusal_status == InputError.status:
        show_left_out(Page(sys.stderr), launch.several.left_out)
        raise CannotPlanError("none of the router's models can be read")
    return launch


def _refuse_empty_router(command: str, job: Job) -> None:
    """Raise CannotPlanError if the user wanted a router, or `serve` would start an empty one."""
    if job.names_router:
        raise CannotPlanError(
            "the router has no models. --models-dir takes a folder of .gguf files, and a preset "
            "needs a section with `model` or `hf-repo`"
        )
    if command != "serve":
        return
    if not (job.is_link or job.options.quiet or job.options.json or job.options.dry_run):
        with contextlib.suppress(LlamafitError), on_stderr() as page:  # the router starts anyway
            show_what_machine_can_run(page, job)
            page.line()
    raise CannotPlanError(
        "no model is named, so this is a router, and it has no models yet. To serve one, give a "
        "GGUF file, -hf REPO, or a name that `llamafit list` shows. `llamafit search` finds one"
    )
