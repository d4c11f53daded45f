"""`llamafit list`: finds the models on this machine, and plans each as if it ran alone."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llamafit.errors import InputError, UnreachableError
from llamafit.hardware.machine import Machine
from llamafit.launch import names
from llamafit.launch.confirm import estimate_plan
from llamafit.launch.job import Job
from llamafit.launch.named_models import models_file, own_preset_path, section_flags, section_models
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp.arguments import given_path
from llamafit.llamacpp.router import ListedModel
from llamafit.llamacpp.settings import BY_FLAG, EXPOSING, SECRETS, Settings
from llamafit.model import library
from llamafit.model.library import StoredModel
from llamafit.model.sources import ModelFiles, open_addons
from llamafit.multi.models import (
    OpenModel,
    Progress,
    job_for_model,
    open_model,
    prepare_model,
    shared_line,
)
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
    models_file: str | None


Opener = Callable[[Machine], OpenModel]


class Scan(NamedTuple):
    models: list[tuple[StoredModel, Opener]]  # the sections first
    strays: list[str]
    searched: list[str]
    sections: dict[str, ListedModel]


def scan(job: Job, paths: Sequence[str], with_projectors: bool, on_progress: Progress) -> Scan:
    """Find the models under `paths`, or else those of models.ini and the folders that we know.

    Without `with_projectors`, only a name that selects its projector is opened with it."""
    if job.names_model:
        raise InputError("give folders or files as plain words here, with no -m or -hf.")
    preset_path = given_path(job.line_arguments, Settings.models_preset)
    searched = list(paths)
    if not paths and not preset_path:
        searched, preset_path = names.folders_to_list(job.environment), own_preset_path()
    found = library.find_models(searched, lambda folder: on_progress(f"Searching {folder}", 0))
    stored, strays = library.read_library(found, on_progress)
    preset = UserPreset(preset_path, job.build, job.found.server, job.environment)
    sections = {section.section.strip(): section for section in section_models(preset)}
    if not sections:
        preset.require_valid()
    models: list[tuple[StoredModel, Opener]] = [
        (
            StoredModel(name, preset.file.path, "preset"),
            partial(_open_section, job, preset, section),
        )
        for name, section in sections.items()
    ]
    for model in stored:
        if model.name not in sections:
            with_projector = with_projectors or model.owns_companions
            models.append((model, partial(_open_stored, job, model, with_projector)))
    return Scan(models, strays, [*filter(None, [preset_path]), *searched], sections)


def list_plans(job: Job, paths: Sequence[str], on_progress: Progress) -> Listing:
    """Plans each model from its header only, because probing them all would take too long."""
    models, strays, searched, _ = scan(job, paths, False, on_progress)
    machine, rows = job.machine(), []
    named_files: set[str] = set()
    for index, (model, open_one) in enumerate(models):
        if model.source != "preset" and os.path.realpath(model.path) in named_files:
            continue
        on_progress(f"Planning {model.name}", index / len(models))
        try:
            opened = open_one(machine)
        except (InputError, UnreachableError) as error:
            rows.append(ListedPlan(model, None, str(error)))
            continue
        if model.source == "preset":
            model = replace(model, path=opened.files.model.path or opened.files.model.name)
            named_files.add(os.path.realpath(model.path))
        rows.append(ListedPlan(model, estimate_plan(opened.inputs)))
    names.remember(model for model, _ in models)
    if any(model.source != "preset" for model, _ in models):
        names.remember_folders(paths)
    return Listing(rows, strays, searched, machine, models_file())


def _open_section(job: Job, preset: UserPreset, model: ListedModel, machine: Machine) -> OpenModel:
    flags, options = section_flags(preset, model, shared_line(job), job.options)
    # A config's own command gives the keys and the address. The hub's token is needed to read.
    left_out = (SECRETS | EXPOSING) - {Settings.hf_token}
    flags = [words for words in flags if BY_FLAG.get(words[0]) not in left_out]
    return open_model(job_for_model(replace(job, options=options), flags), job, machine)


def _open_stored(job: Job, model: StoredModel, with_projector: bool, machine: Machine) -> OpenModel:
    if not model.file:
        raise InputError(model.problem or "")
    given = {argument.setting for argument in job.arguments} - {Settings.mmproj_auto}
    own = names.flags_for(model, with_projector and job.settings.mmproj_auto, given, job.build)
    child = job_for_model(job, own)
    if why := child.why_unplannable():
        raise InputError(f"it cannot be planned: {why}.")
    files = open_addons(ModelFiles(model.file), child.settings, job.environment)
    return prepare_model(child, files, job, machine)
