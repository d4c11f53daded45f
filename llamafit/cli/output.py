"""What serve, flags and check print of a plan before they act on it."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from llamafit.cli.job import Job
from llamafit.cli.planning import Outcome
from llamafit.errors import DoesNotFitError
from llamafit.report import words
from llamafit.report.as_json import Object, plan_object, planless, print_json
from llamafit.report.page import Page
from llamafit.report.refusal import Invocation, Suggestion, show_refusal, suggestions
from llamafit.report.table import show_table
from llamafit.server.command import Command, without_variables
from llamafit.text import shell_line


def ways_out(job: Job, outcome: Outcome) -> list[Suggestion]:
    invocation = Invocation(job.command, job.arguments, job.own)
    return [] if outcome.plan.fits else suggestions(outcome.plan, invocation)


def json_of(job: Job, outcome: Outcome, found: list[Suggestion] | None = None) -> Object:
    """Secrets are real only where the point of the output is to be run."""
    runnable = job.command == "flags" or job.options.dry_run
    found = ways_out(job, outcome) if found is None else found
    return plan_object(*outcome, found, runnable and may_start(job, outcome))


def may_start(job: Job, outcome: Outcome) -> bool:
    return outcome.plan.fits or (job.options.force and job.command != "explain")


def announce(
    job: Job, outcome: Outcome, table: bool = True, found: Sequence[Suggestion] = ()
) -> None:
    """On stderr, whose loss is no reason not to start."""
    plan, warnings = outcome.plan, outcome.warnings
    with contextlib.suppress(OSError):
        page = Page(sys.stderr)
        if table and not (job.options.quiet or job.options.json):
            show_table(page, plan)
            if warnings or may_start(job, outcome):
                page.line()
        page.warnings(warnings)
        if not may_start(job, outcome):
            show_refusal(page, plan, found)
        elif not plan.fits:
            page.warnings([f"Going on by --force, though it does not fit. {words.shortfall(plan)}"])


def conclude(job: Job, outcome: Outcome, table: bool = True) -> int:
    """Print what the options ask for. The status is 0 if the plan may be started."""
    refused = not may_start(job, outcome)
    found = ways_out(job, outcome) if refused or job.options.json else []
    if job.options.json:
        print_json(json_of(job, outcome, found))
    announce(job, outcome, table, found)
    if refused:
        return DoesNotFitError.status
    if job.options.dry_run and not job.options.json:
        print_command(outcome.command)
    return 0


def print_command(command: Command) -> None:
    print_lines([shell_line(without_variables(command.unset, command.argv(secrets=True)))])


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
