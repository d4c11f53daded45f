"""`llamafit list`: finds the models on this machine, and plans each as if it ran alone."""

from collections.abc import Sequence
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.hardware.machine import Machine
from llamafit.launch import names
from llamafit.launch.confirm import estimate_plan
from llamafit.launch.job import Job
from llamafit.model import library
from llamafit.model.library import Library, StoredModel
from llamafit.model.sources import ModelFiles, open_addons
from llamafit.multi.models import OpenModel, Progress, job_for_model, prepare_model
from llamafit.planner.plan import Plan


class ListedPlan(NamedTuple):
    model: StoredModel
    plan: Plan | None
    problem: str | None = None


class Listing(NamedTuple):
    rows: list[ListedPlan]
    strays: list[str]  # projectors, adapters and drafts with no model beside them
    searched: list[str]
    machine: Machine


def scan(job: Job, paths: Sequence[str], on_progress: Progress) -> tuple[Library, list[str]]:
    """The models under `paths` or in the usual folders, and the folders that were searched."""
    if job.names_model:
        raise InputError("give folders or files as plain words here, with no -m or -hf.")
    searched = list(paths) or [str(folder) for folder in library.usual_folders(job.environment)]
    found = library.find_models(searched, lambda folder: on_progress(f"Searching {folder}", 0))
    return library.read_library(found, on_progress), searched


def list_plans(job: Job, paths: Sequence[str], on_progress: Progress) -> Listing:
    """Plans each model from its header only, because probing them all would take too long."""
    (models, strays), searched = scan(job, paths, on_progress)
    machine, rows = job.machine(), []
    for index, model in enumerate(models):
        on_progress(f"Planning {model.name}", index / len(models))
        try:
            opened = open_stored(job, model, machine, with_projector=model.owns_companions)
            rows.append(ListedPlan(model, estimate_plan(opened.inputs)))
        except InputError as error:
            rows.append(ListedPlan(model, None, str(error)))
    names.remember(models)
    return Listing(rows, strays, searched, machine)


def open_stored(job: Job, model: StoredModel, machine: Machine, with_projector: bool) -> OpenModel:
    if not model.file:
        raise InputError(model.problem or "")
    own = names.flags_for(model, with_projector and job.settings.mmproj_auto)
    child = job_for_model(job, own)
    if why := child.why_unplannable():
        raise InputError(f"it cannot be planned: {why}.")
    files = open_addons(ModelFiles(model.file), child.settings, job.environment)
    return prepare_model(child, files, job, machine)
