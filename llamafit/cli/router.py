"""What `serve`, `explain` and `flags` do with a line that names no model: it is a router's."""

import contextlib
import sys
from functools import partial

from llamafit.cli.output import (
    announce_address,
    print_arguments,
    print_lines,
    refusals_as_json,
    show_what_machine_can_run,
)
from llamafit.errors import CannotPlanError, DoesNotFitError, InputError, LlamafitError
from llamafit.launch.job import Job
from llamafit.multi import router
from llamafit.multi.models import SeveralPlans
from llamafit.multi.router import PlannedRouter
from llamafit.report.as_json import print_json
from llamafit.report.multi import (
    NOTHING_TO_SERVE,
    router_object,
    show_flags_and_command,
    show_left_out,
    show_router,
    typed_command,
)
from llamafit.report.page import BAD, Page, first_that_fits
from llamafit.report.progress import progress_when_slow

_NO_MODELS = (
    "the router has no models. --models-dir takes a folder of .gguf files, and a preset needs a "
    "section with `model` or `hf-repo`"
)
_NONE_NAMED = (
    "no model is named, so this is a router, and it has no models yet. To serve one, give a GGUF "
    "file, -hf REPO, or a name that `llamafit list` shows"
)
# Whether `explain` has each model's flags, and why each was left out.
_EVER_SHORTER = ((True, True), (False, True), (False, False))


def run_router(command_name: str, job: Job) -> int | None:
    """The exit status, or None if there is no router to plan."""
    models = router.router_models(job)
    if not models:
        return None
    if not models.listed:
        if job.names_router:
            raise CannotPlanError(_NO_MODELS)
        if command_name == "serve":
            _show_first_steps(job)
            raise CannotPlanError(_NONE_NAMED)
        return None
    options = job.options
    plan = router.plan_and_reserve_router if command_name == "serve" else router.plan_router
    with refusals_as_json(job), progress_when_slow(options.quiet) as on_progress:
        planned = plan(job, models, on_progress)
    has_only_bad_input = status_without_models(planned.several) == InputError.status
    if job.is_link and not planned.may_start and has_only_bad_input:
        show_left_out(Page(sys.stderr), planned.several.left_out)
        raise CannotPlanError("none of the router's models can be read")
    if command_name == "flags":
        planned.warnings.extend(router.environment_warnings(planned))
    if options.json:
        is_runnable = command_name == "flags" or options.dry_run
        print_json(router_object(planned, secrets=is_runnable and planned.may_start))
    _show(command_name, job, planned)
    if not planned.may_start:
        return status_without_models(planned.several)
    if options.dry_run and not options.json:
        print_lines([typed_command(planned, secrets=True).line()])
    elif command_name == "flags" and not options.json:
        print_arguments(planned.command)
    elif command_name == "serve" and not options.dry_run:
        announce_address(job)
        router.become_router(job, planned)
    return 0


def _show_first_steps(job: Job) -> None:
    if not (job.is_link or job.options.quiet or job.options.json or job.options.dry_run):
        with contextlib.suppress(OSError, LlamafitError):  # an empty router needs neither
            show_what_machine_can_run(page := Page(sys.stderr), job)
            page.line()


def status_without_models(plans: SeveralPlans) -> int:
    is_bad_input = all(why.problem for why in plans.left_out.values())
    return InputError.status if is_bad_input else DoesNotFitError.status


def _show(command_name: str, job: Job, planned: PlannedRouter) -> None:
    options = job.options
    is_brief = options.quiet or options.json
    if command_name == "explain" and not (is_brief or options.dry_run):
        screens = [partial(_explain, planned, *parts) for parts in _EVER_SHORTER]
        show = screens[0] if options.details else first_that_fits(screens)
        show(Page(sys.stdout))
        return
    with contextlib.suppress(OSError):  # start even if stderr is gone
        page, has_table = Page(sys.stderr), command_name == "serve" and not is_brief
        if has_table:
            show_router(page, planned)
        _show_faults(page, planned, after_table=has_table)
        if has_table and planned.may_start:
            page.line()
            page.prose('A request picks a model by its name above, in its "model" field.', 0)


def _explain(planned: PlannedRouter, has_flags: bool, has_causes: bool, page: Page) -> None:
    show_router(page, planned)
    _show_faults(page, planned, after_table=True, has_causes=has_causes)
    show_flags_and_command(page, planned, has_flags)


def _show_faults(
    page: Page, planned: PlannedRouter, after_table: bool, has_causes: bool = True
) -> None:
    left_out = {
        n: why for n, why in planned.several.left_out.items() if n not in planned.without_plan
    }
    if after_table and planned.several.launches and (left_out or planned.warnings):
        page.line()
    show_left_out(page, left_out, has_causes)
    page.warnings(planned.warnings)
    if not planned.may_start:
        page.prose(NOTHING_TO_SERVE, 0, BAD)
