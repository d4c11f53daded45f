"""`llamafit config`: writes the plans of several models as a router preset or llama-swap config."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.hardware.machine import Machine
from llamafit.launch.flags import NO_PIPELINE, NO_PIPELINE_NOTE
from llamafit.launch.job import Job
from llamafit.llamacpp.arguments import last_argument
from llamafit.llamacpp.command import Command, build_command
from llamafit.llamacpp.presets import shorten_tag
from llamafit.llamacpp.router import PRESET_ONLY_KEYS, ListedModel
from llamafit.llamacpp.settings import EXPOSING, SECRETS, Settings
from llamafit.multi import llama_swap
from llamafit.multi.fallback import add_fallbacks
from llamafit.multi.joint_plan import LeftOut, plan_together
from llamafit.multi.later_models import target_for_added_models
from llamafit.multi.library import Opener, Scan, scan
from llamafit.multi.llama_swap import ModelCommand, plan_for_sets, sets_that_fit
from llamafit.multi.models import (
    OpenModel,
    Progress,
    SeveralPlans,
    build_launches,
    models_at_once,
    open_models,
    plan_several,
    shared_line,
)
from llamafit.multi.pools import SharedPools
from llamafit.multi.presets import (
    FILE_SETTINGS,
    URL_SETTINGS,
    model_section,
    preset_text,
    section_of,
    writable_path,
)
from llamafit.multi.router_models import cached_names
from llamafit.multi.router_plans import router_pools
from llamafit.shell import ShellCommand
from llamafit.text import plural

_WRITTEN_BY = "Written by `llamafit config`, for this machine and this build of llama-server."
_WRITE_AGAIN = "Write it again when either changes, and after any edit that moves memory."
_FOR_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "ONEAPI_DEVICE_SELECTOR",
    "GGML_",
)


class WrittenConfig(NamedTuple):
    text: str
    several: SeveralPlans
    warnings: list[str]
    sets: list[tuple[str, ...]] | None = None  # for llama-swap; the router has only a count


def router_config(job: Job, paths: Sequence[str], on_progress: Progress) -> WrittenConfig:
    job, warnings = _variables_to_flags(job)
    # A shared flag that a preset cannot hold would fail every model, so report it once, here.
    section_of(shared_line(job), job.build)
    found, opened, unopened, machine = _open_all(job, paths, on_progress)
    named = {name: section for name, section in found.sections.items() if name in opened}
    counts = models_at_once(job, len(opened), sum(model.loads_at_start for model in named.values()))
    joint = plan_several(opened, router_pools(job, machine), counts, on_progress)
    several = build_launches(opened, add_fallbacks(opened, joint), unopened)

    sections, cached = {}, set(cached_names(job))
    for model, _ in found.models:
        if launch := several.launches.get(model.name):
            # Use the router's name for a cached model, so that it is not listed twice.
            short = shorten_tag(model.name)
            in_cache = model.source == "hub" and short not in sections
            name = short if in_cache else model.name
            listed = ListedModel(name, {}, {}, in_cache)
            if section := named.get(model.name):  # its other keys are flags of the command
                own = {k: v for k, v in section.other_settings.items() if k in PRESET_ONLY_KEYS}
                listed = section._replace(other_settings=own)
            sections[name] = model_section(job, listed, launch.command)
    count = several.joint.count
    start = ["llama-server", "--models-preset", "THIS_FILE", "--models-max", str(count)]
    variables = _device_variables(job) | several.variables
    comments = [
        _WRITTEN_BY,
        _WRITE_AGAIN,
        f"Any {plural(count, 'model')} of these fit at once. Start the router with:",
        f"  {ShellCommand(start, variables).line()}",
    ]
    for_all = {}
    if unplanned := sorted(cached - sections.keys()):
        if target := target_for_added_models(several.joint, count):
            for_all["fit-target"] = str(target)
        warnings.append(
            f"The router also lists its cache, and there is no plan for {', '.join(unplanned)}. "
            "Start it with LLAMA_CACHE set to an empty folder."
        )
        comments.append("Set LLAMA_CACHE to an empty folder, or it lists models that have no plan.")
    text, name_warnings = preset_text(job, sections, for_all, [*comments, *_notes(several)])
    return WrittenConfig(text, several, [*several.warnings(), *warnings, *name_warnings])


def llama_swap_config(job: Job, paths: Sequence[str], on_progress: Progress) -> WrittenConfig:
    job, warnings = _variables_to_flags(job)
    for argument in shared_line(job):
        if not all(map(llama_swap.can_hold, argument.words)):
            raise InputError(
                f"llama-swap would change the value of {argument.words[0]}: it has a line break "
                "or `${`. Change it, or put it in a file."
            )
    variables = _device_variables(job)
    for name, value in variables.items():
        if not llama_swap.can_hold(f"{name}={value}"):
            raise InputError(f"llama-swap would change {name}: it has a line break or `${{`.")
    _, opened, unopened, machine = _open_all(job, paths, on_progress)
    given = last_argument(job.arguments, Settings.models_max)
    planner = plan_together if given else plan_for_sets
    counts = models_at_once(job, len(opened))
    joint = plan_several(opened, SharedPools(machine), counts, on_progress, planner)
    sets = sets_that_fit(joint, joint.count if given else len(opened), llama_swap.MAX_SETS)
    several = build_launches(opened, add_fallbacks(opened, joint, sets), unopened)

    ids: dict[str, str] = {}
    for name in several.launches:
        others = {*several.launches, *ids.values()} - {name}
        ids[name] = llama_swap.model_id(name, others)
        if ids[name] != name:
            warnings.append(f"llama-swap cannot hold the name {name}, so it is {ids[name]}.")
    commands = {}
    for name, launch in several.launches.items():
        groups = list(_word_groups(launch.command))
        commands[ids[name]] = ModelCommand(groups, {**variables, **launch.command.variables})
    id_sets = [[ids[name] for name in group] for group in sets]
    comments = [_WRITTEN_BY, _WRITE_AGAIN, *_notes(several)]
    text = llama_swap.render_config(commands, id_sets, comments)
    return WrittenConfig(text, several, [*several.warnings(), *warnings], sets)


def _notes(several: SeveralPlans) -> list[str]:
    commands = (launch.command.argv() for launch in several.launches.values())
    return [NO_PIPELINE_NOTE] if any(NO_PIPELINE in argv for argv in commands) else []


def _device_variables(job: Job) -> dict[str, str]:
    """The variables that decided which cards the plans are for, and how those are used."""
    return dict(
        sorted(item for item in job.environment.items() if item[0].startswith(_FOR_DEVICES))
    )


def _word_groups(command: Command) -> Iterator[Sequence[str]]:
    """The program, then each flag with its values, using paths that llama-swap can hold."""
    yield command.program
    for argument in command.passed + command.chosen:
        if argument.setting in FILE_SETTINGS and os.path.isfile(argument.words[1]):
            yield [argument.words[0], writable_path(argument.words[1], llama_swap.can_hold)]
        elif not argument.is_secret:
            yield argument.words


def _variables_to_flags(job: Job) -> tuple[Job, list[str]]:
    """Turns environment variables into flags, because the config runs in another environment.

    Secrets and addresses are left out. They belong on the command that starts the router or proxy.
    """
    arguments = []
    left_out: list[str] = []
    for argument in job.arguments:
        if argument.setting in (*SECRETS, *EXPOSING):
            if argument.origin == "line":
                left_out += argument.words[:1]
        elif argument.origin == "variable":
            arguments.append(argument._replace(origin="line", variable=None))
        else:
            arguments.append(argument)
    converted = {
        argument.variable for argument in job.arguments if argument.setting is not Settings.hf_token
    }
    environment = {name: text for name, text in job.environment.items() if name not in converted}
    warnings = [f"The config leaves out {', '.join(left_out)}."] if left_out else []
    return replace(job, arguments=arguments, environment=environment), warnings


def _open_all(
    job: Job, paths: Sequence[str], on_progress: Progress
) -> tuple[Scan, dict[str, OpenModel], dict[str, LeftOut], Machine]:
    found = scan(job, paths, True, on_progress)
    if not found.models:
        where = ", ".join(found.searched) or "the usual folders"
        raise InputError(f"there is no GGUF model in {where}. Name a folder that has some.")
    machine = job.machine()
    openers = {model.name: partial(_open, job, each, machine) for model, each in found.models}
    opened, unopened = open_models(openers, on_progress)
    files = {
        name: os.path.realpath(model.files.model.path or name) for name, model in opened.items()
    }
    named_files = {path for name, path in files.items() if name in found.sections}
    for name, path in files.items():
        if name not in found.sections and path in named_files:  # its section stands for it
            del opened[name]
    return found, opened, unopened, machine


def _open(job: Job, open_one: Opener, machine: Machine) -> OpenModel:
    opened = open_one(machine)
    # Check the paths now, so that a model that cannot be written gets no share of the memory.
    command = build_command((), job.build, opened.job.arguments, (), opened.files.paths)
    sources = (*FILE_SETTINGS, *URL_SETTINGS)
    section_of((argument for argument in command.passed if argument.setting in sources), job.build)
    return opened
