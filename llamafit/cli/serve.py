"""`llamafit serve`: plan, print the table, and become llama-server."""

import os
import sys

from llamafit import store
from llamafit.cli import output
from llamafit.cli.job import Job, read_job
from llamafit.cli.planning import Outcome, fetch, make_outcome
from llamafit.cli.record import record
from llamafit.report.as_json import planless, print_json
from llamafit.report.page import Page
from llamafit.server import flags, process
from llamafit.server.command import build_command


def run(words: list[str]) -> int:
    job = read_job("serve", words)
    if any(name in flags.QUESTIONS for argument in job.arguments for name in argument.words[:1]):
        return _pass_through(job, [])
    if job.options.force and (why := job.unplannable()):
        return _pass_through(job, [f"Starting with no plan: {why}."])
    job.require_plannable()
    with output.refusals_as_json(job):
        outcome = _plan_and_record(job)
    status = output.conclude(job, outcome)
    if not status and not job.options.dry_run:
        process.become(outcome.command.argv(secrets=True), outcome.command.environment())
    return status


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


def _pass_through(job: Job, warnings: list[str]) -> int:
    command = build_command(job.server().path, job.dialect, job.arguments)
    Page(sys.stderr).warnings(warnings)
    if job.options.json:
        print_json(planless(fits=None, argv=command.argv(job.options.dry_run), warnings=warnings))
    elif job.options.dry_run:
        output.print_command(command)
    if not job.options.dry_run:
        process.become(command.argv(secrets=True), command.environment())
    return 0
