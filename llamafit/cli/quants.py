"""`llamafit explain -hf REPO` with no quant: which of its files to download."""

import sys
from dataclasses import replace

from llamafit.cli import output
from llamafit.cli.job import Job
from llamafit.cli.planning import make_setup, outcome_of
from llamafit.errors import AccessError, DoesNotFitError, InputError
from llamafit.model import hub_files
from llamafit.model.files import File
from llamafit.model.repository import Repository
from llamafit.model.sources import Files, wanted_model, with_addons
from llamafit.planner.confirm import unconfirmed
from llamafit.planner.quants import Quant, best
from llamafit.report.as_json import print_json
from llamafit.report.page import BAD, Page
from llamafit.report.quants import quant_object, show_quants
from llamafit.report.words import shortfall
from llamafit.server.command import argument_for, words_of


def explain_quants(job: Job) -> int:
    wanted = wanted_model(job.request)
    repository = Repository(wanted.repo, job.request)
    paths, skipped = repository.all_paths(wanted)
    machine = job.machine()
    projectors: dict[str | None, File | None] = {None: None}
    quants, addons = [], None
    for path in hub_files.models(paths):
        projector = hub_files.projector_for(path, paths) if wanted.projector else None
        if projector and projector not in projectors:
            projectors[projector] = repository.open(projector)
        try:
            model = repository.open(path)
            addons = addons or with_addons(Files(model), job.request)
            files = addons._replace(
                model=model, projector=addons.projector or projectors[projector]
            )
            plan = unconfirmed(make_setup(job, files, machine))
        except AccessError:
            raise
        except InputError as error:
            skipped.append(f"Left out: {error}")
            continue
        quants.append(Quant(hub_files.tag_of(path), path, plan))
    if not quants:
        raise InputError(skipped[-1].removeprefix("Left out: "))
    quants.sort(key=lambda quant: quant.plan.setup.model.size_bytes)
    chosen = best(quants)
    shown = chosen or quants[0]

    # The tag alone may name another file first, as Q4_K_M does beside UD-Q4_K_M.
    by_tag = hub_files.choose(wanted._replace(tag=shown.tag), paths)
    naming = [argument_for("-hf", f"{wanted.repo}:{shown.tag}")]
    if not by_tag or by_tag.model != shown.path:
        naming = [argument_for("-hf", wanted.repo), argument_for("--hf-file", shown.path)]
    job = replace(job, arguments=[*naming, *(a for a in job.arguments if a.key != "hf_repo")])
    outcome = outcome_of(job, {}, shown.plan)
    outcome.warnings.extend(skipped)
    if job.options.json:
        listed = [quant_object(quant, chosen) for quant in quants]
        print_json(output.json_of(job, outcome) | {"quants": listed})
    elif job.options.quiet or job.options.dry_run:
        output.conclude(job, outcome, table=False)
    else:
        page = Page(sys.stdout)
        show_quants(page, wanted.repo, quants, chosen)
        page.warnings(outcome.warnings)
        if chosen:
            page.heading("Command")
            typed = words_of(argument for argument in job.arguments if argument.origin == "line")
            page.command(["llamafit", "serve", *typed, *job.real_options])
        else:
            page.line()
            page.prose(f"No quant fits. With {shown.tag}: {shortfall(shown.plan)}", 0, BAD)
    return 0 if chosen else DoesNotFitError.status
