"""From a job and its files to a plan and its command."""

from collections.abc import Mapping
from typing import NamedTuple

from llamafit.core.cache_types import is_quantized
from llamafit.core.errors import InputError
from llamafit.core.machine import HOST, Machine
from llamafit.core.turn import Turn
from llamafit.launch.beside import projector_offer
from llamafit.launch.flags import chosen_arguments
from llamafit.launch.job import Job
from llamafit.launch.obstacles import with_obstacles
from llamafit.launch.patterns import require_quick
from llamafit.launch.preferences import with_preferences
from llamafit.launch.probing import probed_plan
from llamafit.memory.weights import place_of
from llamafit.model.addons import read_adapter, read_projector
from llamafit.model.drafts import MTP, can_run_mtp
from llamafit.model.shape import read_model
from llamafit.model.sources import ModelFiles, open_files
from llamafit.planner.choices import uses_flash
from llamafit.planner.inputs import PlanInputs, draft_kinds
from llamafit.planner.plan import Plan
from llamafit.planner.warnings import warnings
from llamafit.server.command import Command, build_command, unknown_flags


class PlannedLaunch(NamedTuple):
    plan: Plan
    command: Command
    warnings: list[str]

    def may_start(self, job: Job) -> bool:
        return self.plan.fits or job.options.force


def plan_job(job: Job) -> PlannedLaunch:
    """Downloads nothing: a model that is not here is planned from its remote header."""
    job.require_plannable()
    return plan_launch(job, open_files(job.request, job.environment))


def plan_launch(job: Job, files: ModelFiles, machine: Machine | None = None) -> PlannedLaunch:
    """With the probe, where one can be had. `machine` defaults to the job's own."""
    plan = probed_plan(job, files, plan_inputs(job, files, machine))
    plan = with_preferences(job, files, plan)
    planned = with_command(job, files.paths, plan if machine else with_obstacles(job, plan))
    planned.warnings.extend(projector_offer(job.request, files))
    return planned


def with_command(job: Job, paths: Mapping[str, str], plan: Plan) -> PlannedLaunch:
    program = job.found.program
    command = build_command(program, job.build, job.arguments, chosen_arguments(plan), paths)
    return PlannedLaunch(plan, command, [*warnings(plan), *unknown_flags(job.arguments, job.build)])


def plan_inputs(job: Job, files: ModelFiles, machine: Machine | None = None) -> PlanInputs:
    request, (model, projector, draft, adapters) = job.request, files
    image_limits = request.projector.image_tokens, request.projector.batch_tokens
    inputs = PlanInputs(
        model=read_model(model.name, model.header, request.model.key_overrides),
        projector=projector and read_projector(projector.name, projector.header, *image_limits),
        draft=draft and read_model(draft.name, draft.header),
        loras=tuple(part for file in adapters for part in read_adapter(file.name, file.header)),
        request=request,
        machine=machine or job.machine(),  # after the files, whose faults come first
        build=job.build,
        turn=job.options.turn or Turn(),
        users=job.options.users,
    )
    _check_users(inputs)
    _check_pins(inputs, job.options.force)
    if not job.options.force:
        _check_drafting(inputs)
    require_quick(request.placement.overrides, inputs.model, "-ot")
    require_quick(request.draft.overrides, inputs.draft or inputs.model, "-otd")
    return inputs


def _check_users(inputs: PlanInputs) -> None:
    users, asked = inputs.users, inputs.request.cache
    if not users:
        return
    clashes = {
        "-np": asked.slots not in (None, users.conversations),
        "-c": users.context is not None and asked.context is not None,
        "-kvu": bool(asked.shared),
        "--kv-unified-per-slot": asked.slot_context is not None,
    }
    for flag, is_clash in clashes.items():
        if is_clash:
            raise InputError(
                f"--users gives each conversation a slot and a context, and {flag} says otherwise. "
                "Leave one of them out, from the environment and llama.cpp's config.ini too."
            )


def _check_drafting(inputs: PlanInputs) -> None:
    """The server finds these out only after it has loaded the weights."""
    if inputs.model.traits.draft_kind:
        raise InputError("this file is a draft. Name its model, and pass this file with -md.")
    if MTP in draft_kinds(inputs) and not can_run_mtp(inputs.draft or inputs.model):
        raise InputError(
            f"--spec-type {MTP} needs NextN blocks, and the {'draft' if inputs.draft else 'model'} "
            "has none. Pass the model's MTP file with -md, or leave the flag out."
        )


def _check_pins(inputs: PlanInputs, force: bool) -> None:
    request, machine = inputs.request, inputs.machine
    for rules, devices in (
        (request.placement.overrides, machine.devices),
        (request.draft.overrides, machine.all_devices),
    ):
        names = [device.name for device in devices]
        for _, buffer in rules:
            if place_of(buffer) not in (*names, HOST):
                accepted = ", ".join([*names, "CPU"])
                raise InputError(
                    f"-ot names {buffer}, which is not in use here. It takes {accepted}."
                )
    if request.placement.split_mode == "tensor" and not uses_flash(inputs) and not force:
        raise InputError(
            "-sm tensor needs flash attention, which is off. Use -sm layer, or -fa on."
        )
    type_v = request.cache.type_v or "f16"
    if is_quantized(type_v) and not uses_flash(inputs) and not force:
        raise InputError(
            f"-ctv {type_v} needs flash attention, which is off. Use -ctv f16 or -fa on."
        )
