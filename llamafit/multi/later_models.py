"""Prepares a router for the models that it finds later, in its folder or its cache.

Those have no plan. They get the preset's [*] section, and the server's own --fit places them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.hardware.machine import Device
from llamafit.launch.job import Job
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.command import Command, argument_for, build_command
from llamafit.llamacpp.presets import Section
from llamafit.llamacpp.router import LOAD_ON_STARTUP, ListedModel
from llamafit.llamacpp.settings import MODEL_SOURCES, Settings
from llamafit.multi import shares
from llamafit.multi.fit_targets import STOCK_TARGET_BYTES
from llamafit.multi.joint_plan import JointPlan, LeftOut
from llamafit.multi.models import job_for_model
from llamafit.multi.presets import empty_cache, is_valid_header, section_of
from llamafit.multi.router_models import models_folder
from llamafit.planner.plan import Plan
from llamafit.planner.tight_lines import places_layers
from llamafit.units import MIB

# A child server that gets no model becomes a router itself, and never finishes loading. With this
# variable it ends at once. The router's --models-dir overrides it, and other children ignore it.
_END_CHILD_WITHOUT_MODEL = {"LLAMA_ARG_MODELS_DIR": "no-such-model"}

_NO_FILE = "left out by llamafit"  # the server's log quotes it
_PER_LAYER = ("weights", "kv", "recurrent")


class Sources(NamedTuple):
    """What tells the router where its models are."""

    folder: str | None  # for --models-dir
    sections: dict[str, Section]
    variables: dict[str, str]
    warnings: list[str]


def section_for_all(
    job: Job,
    for_all: ListedModel,
    commands: Sequence[Command],
    line: Sequence[Argument],
    target_mib: int | None,
) -> Section:
    """Return [*]: the user's own, and the flags that had to leave the router's command line.

    It applies to the planned models too, so it has only settings that each of them overrides."""
    try:
        own_job = job_for_model(job, for_all.settings.values())
        passed = build_command((), job.build, own_job.arguments).passed
        arguments = [a for a in passed if a not in line and _is_overridden(a, commands)]
        if target_mib and not own_job.settings.fit_target:
            arguments.append(argument_for("--fit-target", str(target_mib)))
        section = section_of(arguments, job.build)
    except InputError:  # no planned model uses the faulty value
        section = {}
    # The router would count a file that it cannot load among those that it must load at the start.
    others = {key: value for key, value in for_all.other_settings.items() if key != LOAD_ON_STARTUP}
    return section | others


def _is_overridden(argument: Argument, commands: Sequence[Command]) -> bool:
    if argument.setting in (*MODEL_SOURCES, Settings.alias):
        return False
    return all(
        any(other.row is argument.row for other in command.passed + command.chosen)
        for command in commands
    )


def target_for_added_models(joint: JointPlan, models_max: int) -> int | None:
    """Return the MiB that an added model must leave free, so that planned ones can still load.

    None if it is always loaded alone, or if the build has no --fit."""
    peaks = [0]
    plans = [plan for plan in joint.plans.values() if plan.inputs.build.has("--fit-target")]
    for device in joint.pools.machine.all_devices:
        sizes = (_least_bytes(joint, plan, device) for plan in plans)
        peaks.append(shares.peak_bytes(sizes, models_max - 1))
    return math.ceil((STOCK_TARGET_BYTES + max(peaks)) / MIB) if max(peaks) else None


def _least_bytes(joint: JointPlan, plan: Plan, device: Device) -> int:
    """The memory that a model needs on this GPU once --fit has moved all that it can."""
    size_bytes = joint.pools.pool_sizes(plan)[device.name]
    is_fixed = any(decision.setting is Settings.gpu_layers for decision in plan.decisions)
    if is_fixed and not places_layers(plan.inputs):
        return size_bytes
    return size_bytes - sum(plan.usage[device.name, kind] for kind in _PER_LAYER)


def keep_sources(
    job: Job,
    models: Sequence[ListedModel],
    sections: Mapping[str, Section],
    for_all: Section,
    left_out: Mapping[str, LeftOut],
) -> Sources:
    """Let the router read its folder and its cache, unless a model there could hang it.

    `sections` has one for each model that is served."""
    build, sections = job.build, dict(sections)
    unserved = [model for model in models if model.name not in sections]
    folder = models_folder(job) if build.router_reloads else None
    variables, warnings = {}, []
    if job.serves_only_sections:
        variables["LLAMA_CACHE"] = empty_cache()
    if build.router_survives_failed_load:
        sections |= _sections_that_refuse(job, unserved, left_out)
    else:
        if any(model.in_cache for model in unserved):
            variables["LLAMA_CACHE"] = empty_cache()
        if folder and (names := [model.name for model in unserved if model.in_folder]):
            folder = None
            warnings.append(
                f"This build can hang on a request for {', '.join(names)}, so it is not given the "
                "folder, and a reload finds no new file. Update llama.cpp, or move that away."
            )
    if folder and job.may_hide_cards:  # or else the caller sets no variables
        for model in models:
            if (
                model not in unserved
                and model.from_subfolder
                and is_valid_header(model.name, build)
            ):
                sections[model.name] = _without_found_files(sections[model.name], model, for_all)
                variables |= _END_CHILD_WITHOUT_MODEL
    return Sources(folder, sections, variables, warnings)


def _sections_that_refuse(
    job: Job, unserved: Sequence[ListedModel], left_out: Mapping[str, LeftOut]
) -> dict[str, Section]:
    """Return sections with which the left-out models that the router lists fail at once.

    A damaged file in the folder needs none, and so loads once it is whole."""
    sections = {}
    for model in unserved:
        if not is_valid_header(model.name, job.build):
            continue
        if model.in_cache:
            sections[model.name] = {"model": _NO_FILE, "hf-repo": ""}
        elif model.in_folder and (model.section or not left_out[model.name].problem):
            sections[model.name] = {"model": _NO_FILE}
    return sections


def _without_found_files(section: Section, model: ListedModel, for_all: Section) -> Section:
    """Leave the files of a subfolder to the router, which may find others there when it reloads."""
    section = dict(section)
    for key, setting in (("model", Settings.model), ("mmproj", Settings.mmproj)):
        is_found = model.settings.get(setting, ())[1:] == (model.from_subfolder.get(key),)
        if is_found and key not in for_all:
            section.pop(key, None)
    return section
