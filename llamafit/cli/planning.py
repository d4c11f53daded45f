"""From a job and its files to a plan and its command."""

from collections.abc import Mapping
from typing import NamedTuple

from llamafit.cli.job import Job
from llamafit.errors import InputError
from llamafit.machine.pools import HOST, Machine
from llamafit.memory.setup import Setup
from llamafit.memory.weights import place_of
from llamafit.model.addons import read_adapter, read_projector
from llamafit.model.shape import read_model
from llamafit.model.sources import Files, open_files
from llamafit.model.types import is_quantized
from llamafit.planner.confirm import confirmed, unconfirmed
from llamafit.planner.correction import Measurement
from llamafit.planner.plan import Plan
from llamafit.planner.policy import solve, uses_flash
from llamafit.planner.warnings import warnings
from llamafit.server import probe
from llamafit.server.choices import choices
from llamafit.server.command import Command, build_command, unknown_flags


class Outcome(NamedTuple):
    plan: Plan
    command: Command
    warnings: list[str]


def make_setup(job: Job, files: Files, machine: Machine | None = None) -> Setup:
    request, (model, projector, draft, adapters) = job.request, files
    setup = Setup(
        model=read_model(model.name, model.header, request.key_overrides),
        projector=projector
        and read_projector(projector.name, projector.header, request.image_tokens),
        draft=draft and read_model(draft.name, draft.header),
        adapters=tuple(part for file in adapters for part in read_adapter(file.name, file.header)),
        request=request,
        machine=machine or job.machine(),  # after the files, whose faults come first
        dialect=job.dialect,
    )
    _check_pins(setup, job.options.force)
    return setup


def _check_pins(setup: Setup, force: bool) -> None:
    request, machine = setup.request, setup.machine
    for rules, devices in (
        (request.overrides, machine.devices),
        (request.draft_overrides, machine.all_devices),
    ):
        names = [device.name for device in devices]
        for _, buffer in rules:
            if place_of(buffer) not in (*names, HOST):
                accepted = ", ".join([*names, "CPU"])
                raise InputError(
                    f"-ot names {buffer}, which is not in use here. It takes {accepted}."
                )
    if is_quantized(request.type_v or "f16") and not uses_flash(setup) and not force:
        raise InputError(
            f"-ctv {request.type_v} needs flash attention, which is off. Use -ctv f16 or -fa on."
        )


def outcome_of(job: Job, paths: Mapping[str, str], plan: Plan) -> Outcome:
    program = job.build.path if job.build else "llama-server"
    command = build_command(program, job.dialect, job.arguments, choices(plan), paths)
    return Outcome(plan, command, [*warnings(plan), *unknown_flags(job.arguments, job.dialect)])


def make_outcome(job: Job, files: Files) -> Outcome:
    return outcome_of(job, files.paths, _plan(job, files, make_setup(job, files)))


def _plan(job: Job, files: Files, setup: Setup) -> Plan:
    build, path = job.build, files.model.path
    if job.request.split_mode == "row":
        return unconfirmed(setup, "-sm row is planned as if split by layer, with no dry run.")
    if job.options.pretend or not build:
        return unconfirmed(setup)
    if not build.dialect.can_dry_run:
        return unconfirmed(
            setup, "This llama-server is too old for a dry run; update it if you can."
        )
    if job.options.no_probe:
        return unconfirmed(setup)
    if not path:
        return unconfirmed(setup, "The model is not downloaded, so there is no dry run.")
    if job.request.rpc:
        return unconfirmed(setup, "There is no dry run with --rpc, since it would use the network.")
    hardware = [(device.name, device.description) for device in setup.machine.devices]

    def measure(plan: Plan) -> Measurement:
        return probe.measure(build, path, [*job.arguments, *choices(plan)], hardware)

    try:
        return confirmed(setup, measure)
    except probe.RefusedError as error:
        if not job.options.force:
            raise
        return unconfirmed(setup, f"Starting though {error}")


def fetch(job: Job) -> Files | Outcome:
    """The files, downloaded if need be; or the refusal that makes the download pointless."""
    files = open_files(job.request)
    if not files.missing or job.options.dry_run:
        return files
    plan = solve(make_setup(job, files))
    if not plan.fits and not job.options.force:
        return outcome_of(job, files.paths, plan)
    from llamafit.model import hub

    hub.check_disk(files.missing)
    hub.download(files.missing, job.request.hf_token, job.options.quiet)
    return open_files(job.request)
