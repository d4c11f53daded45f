"""Starts llama-server's router with a plan for each of its models, and reserves their memory.

The router starts its child servers itself, so llamafit writes the plans into a preset, which
replaces the user's. The router keeps its folder, in which a reload may find further models.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from llamafit import storage
from llamafit.errors import CannotPlanError, InputError, ServerError
from llamafit.hardware.launch_record import Reservation, Setup
from llamafit.hardware.machine import Machine
from llamafit.launch.extra_room import machines_with_room
from llamafit.launch.job import Job
from llamafit.launch.last_start import compare_with_last_start
from llamafit.launch.preset_checks import check_keys, check_values
from llamafit.launch.setup import (
    describe_setup,
    planned_model,
    reserve_device,
    reserve_ram,
    router_key,
)
from llamafit.launch.start import Launch, reserve_memory
from llamafit.launch.steps import fetch_files
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp.arguments import Argument, last_argument
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.command import Command, argument_for, build_command
from llamafit.llamacpp.router import ListedModel
from llamafit.llamacpp.settings import Settings
from llamafit.multi import later_models, shares
from llamafit.multi.fallback import add_fallbacks
from llamafit.multi.joint_plan import JointPlan, LeftOut, ModelsAtOnce
from llamafit.multi.models import (
    OpenModel,
    Progress,
    SeveralPlans,
    build_launches,
    job_for_section,
    models_at_once,
    no_progress,
    open_model,
    open_models,
    shared_line,
)
from llamafit.multi.models_file import KEY_SETTINGS
from llamafit.multi.presets import (
    model_section,
    preset_text,
    save_preset,
    section_of,
)
from llamafit.multi.router_models import list_models
from llamafit.multi.router_plans import (
    busy_card_warning,
    count_warnings,
    is_slower,
    plan_models,
    slowed_by_count,
)
from llamafit.planner.plan import AT_START
from llamafit.text import plural

_HEADING = "Written by llamafit, which writes it again at each start. Edit your own preset."


@dataclass(frozen=True, kw_only=True)
class RouterLaunch(Launch):
    several: SeveralPlans
    models_max: int
    preset_path: str
    without_plan: list[str]  # the models that are served all the same
    from_cache: list[str]  # served beside the user's folder or preset


@dataclass(frozen=True)
class RouterModels:
    listed: Sequence[ListedModel]
    for_all: ListedModel  # the user's [*] section
    preset: UserPreset


def router_models(job: Job) -> RouterModels | None:
    """The models to serve, of which there may be none. None if the line starts no router."""
    if job.only_prints or job.names_model or job.why_unplannable():
        return None
    if not job.build.has("--models-preset"):
        if job.names_router:
            raise ServerError("this llama-server is too old to be a router. Update llama.cpp.")
        return None
    return RouterModels(*list_models(job))


def plan_and_reserve_router(job: Job, models: RouterModels, on_progress: Progress) -> RouterLaunch:
    """For `serve`: plan, and reserve the memory under this PID, which the router keeps."""
    if job.options.dry_run:
        return plan_router(job, models, on_progress)
    with storage.launch_lock():
        launch = plan_router(job, models, on_progress)
        to_fetch = _models_to_download(launch)
        if launch.may_start and not to_fetch:
            reserve_memory(launch, os.getpid())
    if not to_fetch:
        return launch
    for model in models.listed:
        if model.name in to_fetch:
            fetch_files(job_for_section(job, models.preset, model))
    with storage.launch_lock():
        launch = plan_router(job, models, on_progress)
        reserve_memory(launch, os.getpid())
    return launch


def _models_to_download(launch: RouterLaunch) -> list[str]:
    """Name the models that llamafit must download first, because the router gets an empty cache."""
    if "LLAMA_CACHE" not in launch.command.variables:
        return []
    names = []
    for name, model in launch.several.launches.items():
        if any(
            a.setting in (Settings.hf_repo, Settings.hf_repo_draft) for a in model.command.passed
        ):
            names.append(name)
    return names


def plan_router(
    job: Job, models: RouterModels, on_progress: Progress = no_progress
) -> RouterLaunch:
    """Plan the router, with as much extra room after a failure as costs it no model."""
    machine = job.machine()
    plan_without_room = cache(partial(_plan_router_on, machine, job, models, on_progress))
    for roomy in machines_with_room(job, router_key(job), machine):
        launch = _plan_router_on(roomy, job, models, on_progress)
        several = launch.several
        lacks_memory = any(why.nearest or why.beside for why in several.left_out.values())
        if not lacks_memory or len(several.launches) >= len(plan_without_room().several.launches):
            return compare_with_last_start(launch, machine)
    return compare_with_last_start(plan_without_room(), machine)


def _plan_router_on(
    machine: Machine, job: Job, models: RouterModels, on_progress: Progress
) -> RouterLaunch:
    openers = {m.name: partial(_open, job, models.preset, m, machine) for m in models.listed}
    opened, unopened = open_models(openers, on_progress)

    def plan(listed: Sequence[ListedModel]) -> JointPlan:
        usable = [model for model in listed if model.name in opened]
        counts = _counts(job, len(usable), sum(model.loads_at_start for model in usable))
        to_plan = {model.name: opened[model.name] for model in usable}
        return plan_models(job, machine, to_plan, counts, on_progress)

    joint, warnings = plan(models.listed), []
    own = [model for model in models.listed if not model.is_nested]
    nested = [model.name for model in models.listed if model.is_nested]
    if own and nested:  # those in nested folders are served only if the others do not lose by it
        only_own = plan(own)
        if is_slower(joint, than=only_own):
            joint, models = only_own, replace(models, listed=own)
            unopened = {name: why for name, why in unopened.items() if name not in nested}
            warnings.append(
                f"Not served: {', '.join(nested)}. The router looks only one folder deep, and "
                "models from deeper folders would slow the others down here. To serve one all the "
                "same, name it in a preset."
            )
    several = build_launches(opened, add_fallbacks(opened, joint), unopened)
    launch = _build_router(job, models, several)
    return launch.add_warnings(*warnings, *busy_card_warning(several, machine))


def _counts(job: Job, model_count: int, at_start: int) -> ModelsAtOnce:
    given = last_argument(job.arguments, Settings.models_max)
    if given and 0 < given.value < at_start:
        raise InputError(
            f"{at_start} models have load-on-startup, and --models-max is {given.value}. "
            "Raise it, or leave it out."
        )
    return models_at_once(job, model_count, at_start)


def _open(job: Job, preset: UserPreset, model: ListedModel, machine: Machine) -> OpenModel:
    may_set_role = all(flag.target is not Settings.embeddings for flag in model.settings)
    flags, _ = preset.flags_and_options(model, shared_line(job), job.options)
    check_values(preset, model.section, flags)
    opened = open_model(job_for_section(job, preset, model), job, machine, may_set_role)
    # Check the section now, so that a model that cannot be written gets no share of the memory.
    command = build_command((), job.build, opened.job.arguments, (), opened.files.paths)
    _check_section(job, preset, model, command)
    return opened


def _check_section(job: Job, preset: UserPreset, model: ListedModel, command: Command) -> None:
    own = (argument for argument in command.passed if argument not in job.arguments)
    check_keys(preset, model.section, section_of(own, job.build) | model.other_settings)


def _build_router(job: Job, models: RouterModels, several: SeveralPlans) -> RouterLaunch:
    """Saves the plans as a preset, and builds the router's command and environment."""
    # Always set a limit. Without one the router refuses load-on-startup, and a model that is added
    # later would unload none to make room.
    given = last_argument(job.arguments, Settings.models_max)
    models_max = given.value if given and given.value else several.joint.count
    commands = {name: launch.command for name, launch in several.launches.items()}
    unplanned = _commands_without_plan(job, models, several.left_out)
    commands |= unplanned
    line = _router_line(job, list(commands.values()))
    kept = [model for model in models.listed if model.name in commands]
    target_mib = later_models.target_for_added_models(several.joint, models_max)
    for_all = later_models.section_for_all(
        job, models.for_all, list(commands.values()), line, target_mib
    )
    planned = {model.name: model_section(job, model, commands[model.name], line) for model in kept}
    sources = later_models.keep_sources(job, models.listed, planned, for_all, several.left_out)
    in_folder = [model.name for model in models.listed if sources.folder and model.in_folder]
    text, name_warnings = preset_text(job, sources.sections, for_all, [_HEADING], in_folder)
    path = save_preset(text)

    chosen = [argument_for("--models-preset", path), argument_for("--models-max", str(models_max))]
    given_folder = last_argument(job.arguments, Settings.models_dir)
    if sources.folder or (given_folder and given_folder.origin == "config"):
        chosen.append(argument_for("--models-dir", sources.folder or ""))
    variables = {**several.variables, **sources.variables}
    unset = [name for command in commands.values() for name in command.unset]
    unset += [a.variable for a in job.arguments if a.variable and a.setting is Settings.models_dir]
    command = Command(
        job.found.program,
        passed=tuple(line),
        chosen=tuple(chosen),
        unset=tuple(name for name in dict.fromkeys(unset) if name not in variables),
        variables=variables,
        hf_token=_download_token(commands, line),
    )
    model_count = plural(len(several.launches), "model")
    return RouterLaunch(
        job=job,
        command=command,
        warnings=[
            *several.warnings(),
            *count_warnings(job, several),
            *slowed_by_count(job, several),
            *name_warnings,
            *sources.warnings,
            *_no_plan_warnings(job, several, list(unplanned)),
            *_unused_key_warnings(job, kept),
        ],
        may_start=bool(commands),
        refusal_status=several.refusal_status,
        summary=f"Router · {model_count} · at most {several.joint.count} at once",
        reservations=_reservations(several),
        is_router=True,
        setup=_setup(job, models, several),
        several=several,
        models_max=models_max,
        preset_path=path,
        without_plan=list(unplanned),
        from_cache=[model.name for model in kept if model.in_cache and job.names_router],
    )


def _setup(job: Job, models: RouterModels, several: SeveralPlans) -> Setup:
    sections = (*models.listed, models.for_all)
    return describe_setup(
        job,
        f"A router with {plural(len(several.launches), 'model')}",
        router_key(job),
        several.joint.pools.machine,
        [planned_model(name, launch.plan) for name, launch in several.launches.items()],
        may_sleep=any(Settings.sleep_idle_seconds in section.settings for section in sections),
        is_forced=job.options.force and bool(several.left_out),
    )


def _unused_key_warnings(job: Job, models: Sequence[ListedModel]) -> Iterator[str]:
    has_key = any(argument.setting in KEY_SETTINGS for argument in job.arguments)
    names = [model.name for model in models if KEY_SETTINGS & model.settings.keys()]
    if names and not has_key:
        yield (
            f"A router ignores the key of {', '.join(names)}, so requests need no API key. "
            "Give --api-key in the command."
        )


def _no_plan_warnings(job: Job, several: SeveralPlans, names: list[str]) -> Iterator[str]:
    if names and job.options.force:
        yield (
            f"By --force, {', '.join(names)} may be loaded with no plan. "
            "The router can then run out of memory, or hang."
        )
        return
    for name in names:
        why = several.left_out[name].why_no_plan
        yield f"{name} is served with no plan, and no memory is kept for it: {why}."


def _commands_without_plan(
    job: Job, models: RouterModels, left_out: Mapping[str, LeftOut]
) -> dict[str, Command]:
    """The user's own settings, for the models that llamafit cannot plan, or all with --force."""
    commands = {}
    for model in models.listed:
        if model.name in left_out and (job.options.force or left_out[model.name].why_no_plan):
            try:
                arguments = job_for_section(job, models.preset, model).arguments
                command = build_command((), job.build, arguments)
                _check_section(job, models.preset, model, command)
            except CannotPlanError:
                if models.preset.has_options:  # so the server could not read that one either
                    continue
                raise  # only the user's own preset can hold this section
            except InputError:
                continue
            commands[model.name] = command
    return commands


def _router_line(job: Job, commands: Sequence[Command]) -> list[Argument]:
    """The flags that stay on the router's command line.

    A flag there overrides every section, so a flag that any plan changes moves into the sections.
    """
    chosen = {argument.setting for command in commands for argument in command.chosen}

    def stays(argument: Argument) -> bool:
        is_passed = [argument in command.passed for command in commands]
        if argument.is_secret:
            return any(is_passed)
        return argument.setting not in chosen and all(is_passed)

    own = [a for a in job.line_arguments if a.setting is Settings.models_memory_margin]
    return [*filter(stays, shared_line(job)), *own]


def _download_token(commands: Mapping[str, Command], line: Sequence[Argument]) -> str | None:
    """Return the token of a section, if one has it. It goes in the environment, not the preset."""
    tokens = {
        argument.words[1]
        for command in commands.values()
        for argument in command.passed
        if argument.setting is Settings.hf_token and argument not in line
    }
    if len(tokens) > 1:
        raise CannotPlanError(
            "the preset has several values of hf-token for models that are not downloaded, and "
            "llamafit can pass on only one. Download those models first."
        )
    return next(iter(tokens), None)


def _reservations(several: SeveralPlans) -> tuple[Reservation, ...]:
    """Return the maximum that the router's child servers can use together.

    The planned bytes include each child's driver context, as NVML's figures do."""
    pools = several.joint.pools
    on_devices = [
        reserve_device(pools.machine, device, peak_bytes, _start_bytes(several, device.name))
        for device in pools.machine.all_devices
        if (peak_bytes := several.peak_bytes(device.name))
    ]
    integrated_bytes = sum(each.planned_bytes for each in on_devices if each.pool == HOST)
    ram_bytes = max(several.peak_bytes(HOST) - integrated_bytes, 0) + pools.reserved.get(HOST, 0)
    return *on_devices, reserve_ram(pools.machine, ram_bytes)


def _start_bytes(several: SeveralPlans, device_name: str) -> int:
    """The maximum that the models loaded at once allocate on this device at start-up."""
    sizes = (
        pool.bytes_of(*AT_START)
        for plan in several.joint.plans.values()
        for pool in plan.device_pools
        if pool.name == device_name
    )
    return shares.peak_bytes(sizes, several.joint.count)
