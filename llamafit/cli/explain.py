"""`llamafit explain`: a plan with its reasons, the quants of a repository, or what is running."""

import sys
from dataclasses import replace

from llamafit.cli import output
from llamafit.cli.job import Job, read_job
from llamafit.cli.planning import Outcome, make_outcome
from llamafit.errors import DoesNotFitError
from llamafit.machine import neighbours
from llamafit.machine.nvml import read_cards
from llamafit.model.sources import open_files, wanted_model
from llamafit.planner.alternatives import grid
from llamafit.report import explanation
from llamafit.report.as_json import machine_object, print_json
from llamafit.report.decisions import decisions
from llamafit.report.machine import launch_object, show_launch, show_machine
from llamafit.report.page import Page
from llamafit.report.refusal import show_refusal
from llamafit.report.table import show_table
from llamafit.server.command import without_variables


def run(words: list[str]) -> int:
    job = read_job("explain", words)
    if not job.names_model and all(argument.origin != "line" for argument in job.arguments):
        _explain_servers(job)
        return 0
    job.require_plannable()
    with output.refusals_as_json(job):
        wanted = wanted_model(job.request) if job.request.hf_repo else None
        if wanted and not (wanted.tag or wanted.file):
            from llamafit.cli.quants import explain_quants

            return explain_quants(job)
        outcome = make_outcome(job, open_files(job.request))
    if job.options.json:
        print_json(output.json_of(job, outcome))
    elif job.options.quiet or job.options.dry_run:
        output.conclude(job, outcome, table=False)
    else:
        show_explanation(Page(sys.stdout), job, outcome)
    return 0 if outcome.plan.fits else DoesNotFitError.status


def show_explanation(page: Page, job: Job, outcome: Outcome) -> None:
    plan, command, warnings = outcome
    show_table(page, plan)
    if warnings:
        page.line()
        page.warnings(warnings)
    if not plan.fits:
        explanation.show_grid(page, plan, grid(plan))
        show_refusal(page, plan, output.ways_out(job, outcome))
        return
    if plan.placement.devices:
        explanation.show_layers(page, plan)
    explanation.show_decisions(page, decisions(plan, command.chosen))
    explanation.show_grid(page, plan, grid(plan))
    explanation.show_speed(page, plan)
    page.heading("Command, confirmed by a dry run" if plan.measured else "Command")
    command = command if job.options.server else replace(command, program="llama-server")
    page.command(without_variables(command.unset, command.argv()))


def _explain_servers(job: Job) -> None:
    launches = [] if job.options.pretend else neighbours.launches()
    running = [launch for launch in launches if launch.process()]
    cards = read_cards() if running else []
    shown: list[tuple[neighbours.Launch, dict[str, int | None] | None]]
    shown = [(launch, neighbours.resident_bytes(launch, cards)) for launch in running]
    shown = shown or [(launch, None) for launch in launches[-1:]]
    if job.options.json:
        servers = [launch_object(*entry) for entry in shown]
        print_json({"servers": servers, **({} if shown else machine_object(job.machine()))})
        return
    page = Page(sys.stdout)
    for index, entry in enumerate(shown):
        if index:
            page.line()
        show_launch(page, *entry)
    if not shown:
        show_machine(page, job.machine())
        page.heading("No server has been started yet. Next:")
        page.table(
            [
                ["llamafit explain MODEL.gguf", "see a plan and its reasons"],
                ["llamafit explain -hf OWNER/REPO", "see which quant fits"],
                ["llamafit serve MODEL.gguf", "start the server"],
            ],
            "<",
        )
