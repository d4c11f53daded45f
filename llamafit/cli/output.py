"""What the commands print of a launch before they act on it."""

import contextlib
import os
import sys
from collections.abc import Iterator

from llamafit.advice.advise import Advice, advise
from llamafit.advice.largest_models import what_machine_can_run
from llamafit.errors import DoesNotFitError, InputError
from llamafit.launch.job import Job
from llamafit.launch.start import Launch
from llamafit.launch.steps import ModelLaunch
from llamafit.llamacpp.command import Command
from llamafit.multi.router import RouterLaunch
from llamafit.report.as_json import (
    NO_ROUTER_PLAN,
    JsonObject,
    launch_object,
    plan_object,
    planless,
    print_json,
)
from llamafit.report.largest_models import show_largest_models, show_next_steps
from llamafit.report.machine import show_machine
from llamafit.report.multi import explain_router, router_object, show_router, show_router_faults
from llamafit.report.page import Page
from llamafit.report.plan_screen import show_faults, show_plan
from llamafit.report.words import changes_text


def print_launch(command: str, launch: Launch, more_json: JsonObject | None = None) -> int:
    """Print what the options ask for, and return 0 if the launch may start.

    `command` is llamafit's subcommand. `more_json` has its own fields."""
    options = launch.job.options
    may_start = launch.may_start
    if isinstance(launch, ModelLaunch) and command == "explain":
        may_start = not launch.plan.is_refused  # --force is for starting it
    # Secrets are masked, unless the output is a command to run.
    secrets = may_start and (command == "flags" or options.dry_run)
    if isinstance(launch, ModelLaunch):
        _print_model(command, launch, may_start, secrets, more_json or {})
    elif isinstance(launch, RouterLaunch):
        _print_router(command, launch, secrets)
    else:
        if options.json:
            router = {} if launch.job.names_model else NO_ROUTER_PLAN
            print_json(planless(fits=None, **launch_object(launch, secrets), **router))
        with on_stderr() as page:
            page.warnings(launch.warnings)
    if not may_start:
        return launch.refusal_status
    if command == "serve" and launch.setup.changes and _has_screen(command, launch.job):
        with on_stderr() as page:
            page.prose(changes_text(launch.setup.changes), 0)
    if options.dry_run and not options.json:
        _print_for_script([launch.command.for_shell(secrets=True).line()], launch.command)
    elif command == "flags" and not options.json:
        _print_arguments(launch.command)
    return 0


def announce_trial(launch: ModelLaunch) -> None:
    """Show the plan that `check` or `tune` is about to run.

    It comes with no alternatives, whose probes would disturb the measurement."""
    advice = advise(launch, "check")
    _show_model("check", advice, is_forced=launch.plan.is_refused)


def _has_screen(command: str, job: Job) -> bool:
    if command == "flags" or job.options.quiet or job.options.json:
        return False
    return not (command == "explain" and job.options.dry_run)


def _print_model(
    command: str, launch: ModelLaunch, may_start: bool, secrets: bool, more_json: JsonObject
) -> None:
    options, has_screen = launch.job.options, _has_screen(command, launch.job)
    is_forced = may_start and launch.plan.is_refused
    advice = advise(
        launch,
        command,
        alternatives=options.json or not may_start or (has_screen and not is_forced),
        comparisons=(has_screen and options.details) or (options.json and command == "explain"),
        tables=has_screen and command == "explain",
    )
    if options.json:
        print_json(plan_object(advice, secrets) | more_json)
    _show_model(command, advice, is_forced)


def _show_model(command: str, advice: Advice, is_forced: bool) -> None:
    has_screen = _has_screen(command, advice.launch.job)
    if has_screen and command == "explain":
        show_plan(Page(sys.stdout), advice, is_explanation=True)
        return
    with on_stderr() as page:
        if not has_screen:
            show_faults(page, advice, is_forced)
            return
        show_plan(page, advice, is_explanation=False, is_forced=is_forced)
        if advice.launch.may_start:
            page.line()


def _print_router(command: str, launch: RouterLaunch, secrets: bool) -> None:
    has_screen = _has_screen(command, launch.job)
    if launch.job.options.json:
        print_json(router_object(launch, secrets))
    if has_screen and command == "explain":
        explain_router(Page(sys.stdout), launch)
        return
    with on_stderr() as page:
        if has_screen:
            show_router(page, launch)
        else:
            show_router_faults(page, launch)


@contextlib.contextmanager
def on_stderr() -> Iterator[Page]:
    """Give a page whose errors are ignored, so that the server starts even if stderr is gone."""
    with contextlib.suppress(OSError):
        yield Page(sys.stderr)


def show_what_machine_can_run(page: Page, job: Job) -> None:
    machine = job.machine()
    show_largest_models(page, what_machine_can_run(job, machine))
    page.line()
    show_machine(page, machine, only_doubts=True)
    show_next_steps(page)


def _print_arguments(command: Command) -> None:
    arguments = command.argv(secrets=True)[len(command.program) :]
    if any("\n" in argument for argument in arguments):
        raise InputError("an argument has a line break, so it cannot be one line. Use --json.")
    _print_for_script(arguments, command)


def _print_for_script(lines: list[str], command: Command) -> None:
    """Print these lines as bytes, since a path need not be valid in the terminal's encoding."""
    sys.stdout.buffer.write(b"".join(os.fsencode(line) + b"\n" for line in lines))
    if sys.stdout.isatty():  # a script that reads the command has no use for that
        sys.stdout.flush()
        Page(sys.stderr).explain_odd_flags(command.argv(), 0)


@contextlib.contextmanager
def refusals_as_json(job: Job, more_json: JsonObject | None = None) -> Iterator[None]:
    """Print the object of a refusal that has no plan. `more_json` has the command's own fields."""
    try:
        yield
    except DoesNotFitError as error:
        if job.options.json:
            print_json(planless(refusal=str(error)) | (more_json or {}))
        raise
