"""`llamafit serve`: plan, print the table, and become llama-server."""

import os
import sys

from llamafit import store
from llamafit.cli import output
from llamafit.cli.job import Job, read_job
from llamafit.cli.planning import Outcome, fetch, make_outcome
from llamafit.errors import DoesNotFitError
from llamafit.machine import neighbours
from llamafit.planner.promises import launch_of
from llamafit.report.as_json import print_json
from llamafit.report.page import Page
from llamafit.report.words import summary
from llamafit.server import flags, process
from llamafit.server.command import Command, build_command, words_of


def run(words: list[str]) -> int:
    job = read_job("serve", words)
    if any(name in flags.QUESTIONS for argument in job.arguments for name in argument.words[:1]):
        return _start(job, build_command(job.server().path, job.dialect, job.arguments))
    if job.options.force and (why := job.unplannable()):
        command = build_command(job.server().path, job.dialect, job.arguments)
        warning = f"Starting with no plan: {why}."
        Page(sys.stderr).warnings([warning])
        if job.options.json:
            argv = command.argv(job.options.dry_run)
            print_json(output.planless_refusal(warning) | {"argv": argv, "fits": None})
        return _start(job, command)
    job.require_plannable()
    with output.refusals_as_json(job):
        outcome = _plan_and_record(job)
    if job.options.json:
        print_json(output.json_of(job, outcome))
    output.announce(job, outcome)
    return (
        _start(job, outcome.command) if output.may_start(job, outcome) else DoesNotFitError.status
    )


def _plan_and_record(job: Job) -> Outcome:
    files = fetch(job)
    if isinstance(files, Outcome):
        return files
    if job.options.dry_run:
        return make_outcome(job, files)
    with store.launch_lock():
        outcome = make_outcome(job, files)
        if output.may_start(job, outcome):
            record(outcome, os.getpid())
    return outcome


def record(outcome: Outcome, pid: int) -> neighbours.Launch:
    chosen = list(words_of(outcome.command.chosen))
    launch = launch_of(outcome.plan, pid, summary(outcome.plan), chosen)
    neighbours.save(launch)
    return launch


def _start(job: Job, command: Command) -> int:
    if not job.options.dry_run:
        process.become(command.argv(secrets=True), command.environment())
    if not job.options.json:
        output.print_command(command)
    return 0
