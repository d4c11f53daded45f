"""What the commands print of a plan before they act on it."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from llamafit.advice import Advice, Warn
from llamafit.errors import DoesNotFitError, InputError
from llamafit.launch.alternatives import AdvisedCommand, offered_commands, suggested_commands
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.unplanned import UnplannedLaunch
from llamafit.llamacpp.command import Command
from llamafit.report.as_json import JsonObject, plan_object, planless, print_json
from llamafit.report.offers import show_offers, show_refusal
from llamafit.report.page import Page
from llamafit.report.table import show_table
from llamafit.report.warnings import warning_texts


class PlanPrinter:
    def __init__(self, command_name: str, job: Job, planned: PlannedLaunch) -> None:
        self.command_name, self.job, self.planned = command_name, job, planned
        # --force starts a server that does not fit, and `explain` starts none.
        is_forced = job.options.force and command_name != "explain"
        self.goes_on = is_forced or not planned.plan.is_refused

    def suggestions(self) -> list[AdvisedCommand]:
        return suggested_commands(self.job, self.planned.plan, self.command_name)

    def offers(self) -> list[AdvisedCommand]:
        if self.command_name == "tune":
            return []  # it times them itself
        return offered_commands(self.job, self.planned.plan, self.command_name)

    def json_object(self, found: Sequence[AdvisedCommand] | None = None) -> JsonObject:
        """Secrets are masked, unless the output is a command to run."""
        runnable = self.command_name == "flags" or self.job.options.dry_run
        found = self.suggestions() if found is None else found
        return plan_object(self.planned, found, self.offers(), secrets=runnable and self.goes_on)

    def announce(self, table: bool = True, found: Sequence[AdvisedCommand] = ()) -> None:
        """Prints the plan on stderr. If that fails, the server still starts."""
        plan, warnings, options = self.planned.plan, self.planned.warnings, self.job.options
        with contextlib.suppress(OSError):
            page = Page(sys.stderr)
            if table and not (options.quiet or options.json):
                show_table(page, plan)
                show_offers(page, plan, self.offers())
                if warnings or self.goes_on:
                    page.line()
            page.warnings(warnings)
            if not self.goes_on:
                show_refusal(page, plan, found)
            elif plan.is_refused:
                page.warnings([Advice(Warn.FORCED, plan=plan)])

    def conclude(self, table: bool = True) -> int:
        """Print what the options ask for. The status is 0 if the plan may be started."""
        options = self.job.options
        found = self.suggestions() if options.json or not self.goes_on else []
        if options.json:
            print_json(self.json_object(found))
        self.announce(table, found)
        if not self.goes_on:
            return DoesNotFitError.status
        if options.dry_run and not options.json:
            print_command(self.planned.command)
        return 0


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


def print_arguments(command: Command) -> None:
    arguments = command.argv(secrets=True)[len(command.program) :]
    if any("\n" in argument for argument in arguments):
        raise InputError("an argument has a line break, so it cannot be one line. Use --json.")
    print_lines(arguments)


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
