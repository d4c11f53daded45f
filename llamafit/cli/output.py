"""What the commands print of a plan before they act on it."""

import contextlib
import os
import sys
from collections.abc import Iterator

from llamafit.advice import Advice, Warn
from llamafit.errors import DoesNotFitError, InputError
from llamafit.launch.alternatives import (
    Alternatives,
    alternatives_for,
    offered_commands,
    suggested_commands,
)
from llamafit.launch.explanation import what_machine_can_run
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.serve import server_address
from llamafit.launch.unplanned import UnplannedLaunch
from llamafit.llamacpp.command import Command
from llamafit.report.as_json import JsonObject, plan_object, planless, print_json
from llamafit.report.flags import show_every_flag
from llamafit.report.headline import show_headline
from llamafit.report.largest_models import show_largest_models, show_next_steps
from llamafit.report.machine import show_machine
from llamafit.report.offers import show_faster, show_shortfall, show_ways_to_fit
from llamafit.report.page import HEADING, Page
from llamafit.report.reasons import notes
from llamafit.report.servers import starting_text
from llamafit.report.table import show_table
from llamafit.report.warnings import warning_texts


class PlanPrinter:
    def __init__(self, command_name: str, job: Job, planned: PlannedLaunch) -> None:
        self.command_name, self.job, self.planned = command_name, job, planned
        # --force starts a server that does not fit, and `explain` starts none.
        is_forced = job.options.force and command_name != "explain"
        self.goes_on = is_forced or not planned.plan.is_refused

    def json_object(self) -> JsonObject:
        """Secrets are masked, unless the output is a command to run."""
        job, plan, name = self.job, self.planned.plan, self.command_name
        runnable = name == "flags" or job.options.dry_run
        found = suggested_commands(job, plan, name), offered_commands(job, plan, name)
        return plan_object(self.planned, *found, secrets=runnable and self.goes_on)

    def announce(self, table: bool = True) -> None:
        """Prints the plan on stderr. If that fails, the server still starts."""
        options = self.job.options
        with contextlib.suppress(OSError):
            page = Page(sys.stderr)
            if table and not (options.quiet or options.json):
                self._show_screen(page)
            else:
                page.warnings(self._warnings())
                if not self.goes_on:
                    show_shortfall(page, self.planned.plan)
                    show_ways_to_fit(page, self._alternatives())

    def _show_screen(self, page: Page) -> None:
        plan, details = self.planned.plan, self.job.options.details
        show_headline(page, plan)
        if not self.goes_on:
            show_shortfall(page, plan)
        show_table(page, plan, details)
        sentences = [] if details or plan.is_refused else notes(plan)
        if sentences or self._warnings():
            page.line()
        for sentence in sentences:
            page.prose(sentence)
        page.warnings(self._warnings())
        if not self.goes_on:
            show_ways_to_fit(page, self._alternatives())
            return
        if details:
            show_every_flag(page, plan)
        if not plan.is_refused:
            show_faster(page, plan, self._alternatives())
        page.line()

    def _warnings(self) -> list[Advice]:
        plan, warnings = self.planned.plan, self.planned.warnings
        if self.goes_on and plan.is_refused:
            return [*warnings, Advice(Warn.FORCED, plan=plan)]
        return warnings

    def _alternatives(self) -> Alternatives:
        return alternatives_for(self.job, self.planned.plan, self.command_name)

    def conclude(self, table: bool = True) -> int:
        """Print what the options ask for. The status is 0 if the plan may be started."""
        options = self.job.options
        if options.json:
            print_json(self.json_object())
        self.announce(table)
        if not self.goes_on:
            return DoesNotFitError.status
        if options.dry_run and not options.json:
            print_command(self.planned.command)
        return 0


def announce_address(job: Job) -> None:
    address = server_address(job)
    if address and not (job.options.quiet or job.options.json):
        with contextlib.suppress(OSError):  # start even if stderr is gone
            Page(sys.stderr).prose(starting_text(address), 0, HEADING)


def show_what_machine_can_run(page: Page, job: Job) -> None:
    machine, largest = what_machine_can_run(job)
    show_largest_models(page, largest)
    page.line()
    show_machine(page, machine, only_doubts=True)
    show_next_steps(page)


def print_unplanned(job: Job, unplanned: UnplannedLaunch, is_runnable: bool) -> None:
    """`is_runnable`: the output is a command to run, so its secrets are real."""
    command, warnings = unplanned
    with contextlib.suppress(OSError):  # start even if stderr is gone
        Page(sys.stderr).warnings(warnings)
    if job.options.json:
        argv, texts = command.argv(secrets=is_runnable), warning_texts(warnings)
        print_json(
            planless(fits=None, starts=True, argv=argv, unset=list(command.unset), warnings=texts)
        )
    elif job.options.dry_run:
        print_command(command)


def print_command(command: Command) -> None:
    print_lines([command.for_shell(secrets=True).line()])
    _explain_odd_flags(command)


def print_arguments(command: Command) -> None:
    arguments = command.argv(secrets=True)[len(command.program) :]
    if any("\n" in argument for argument in arguments):
        raise InputError("an argument has a line break, so it cannot be one line. Use --json.")
    print_lines(arguments)
    _explain_odd_flags(command)


def _explain_odd_flags(command: Command) -> None:
    if sys.stdout.isatty():  # a script that reads the command has no use for that
        sys.stdout.flush()
        Page(sys.stderr).explain_odd_flags(command.argv(), 0)


def print_lines(lines: list[str]) -> None:
    """As bytes, since a path need not be valid in the terminal's encoding."""
    sys.stdout.buffer.write(b"".join(os.fsencode(line) + b"\n" for line in lines))


@contextlib.contextmanager
def refusals_as_json(job: Job) -> Iterator[None]:
    try:
        yield
    except DoesNotFitError as error:
        if job.options.json:
            print_json(planless(refusal=str(error)))
        raise
