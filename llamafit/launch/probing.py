"""Runs the probe for a plan, on the right GPUs.

The probe also shows which GPUs the server uses by default, which corrects llamafit's guesses.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import structs

from llamafit.hardware.limits import apply_device_limits
from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.selection import distinct_gpus, kinds_from_probe
from llamafit.launch.flags import NO_PIPELINE, chosen_arguments
from llamafit.launch.hidden_cards import hide
from llamafit.launch.job import Job
from llamafit.llamacpp import probe
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.command import argument_for
from llamafit.llamacpp.probe_result import ProbeError, ProbeResult
from llamafit.memory.draft import can_be_probed
from llamafit.model.files import shard_names
from llamafit.model.sources import split_paths
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan


class OtherDevicesError(Exception):
    """The server left out a device of the plan."""

    def __init__(self, used: Collection[str]) -> None:
        self.used = used


def probe_device_kinds(job: Job, inputs: PlanInputs) -> Machine:
    """If a GPU was guessed to be integrated or discrete, probes to see which the server picks."""
    machine = inputs.machine
    gpus = distinct_gpus(machine.as_listed)
    is_uncertain = len(gpus) > 1 and any(gpu.kind_is_guessed for gpu in gpus)
    if not is_uncertain or not all(gpu.can_open for gpu in gpus) or job.settings.devices:
        return machine
    try:
        result = run_probe(job, inputs, [argument_for("-c", "256")], ())
    except (ProbeError, probe.RefusedError):
        return machine  # the plan's own probe will report the error
    used = result.rows.keys() - {HOST}
    return adopt_server_devices(job, machine, used) if used else machine


def adopt_server_devices(job: Job, machine: Machine, used: Collection[str]) -> Machine:
    return relist_devices(job, machine, kinds_from_probe(machine.as_listed, used))


def relist_devices(job: Job, machine: Machine, devices: Sequence[Device]) -> Machine:
    """The machine with this list of devices, after selecting among them again."""
    relisted = structs.replace(machine, devices=tuple(devices), others=())
    chosen = apply_device_limits(relisted, job.options, job.settings)
    # One of several models has only a share of --vram. Do not reset that to the full amount.
    shares = {device.name: device.free_bytes for device in devices if device.limited}
    kept = []
    for device in chosen.devices:
        if device.name in shares:
            device = structs.replace(device, free_bytes=min(device.free_bytes, shares[device.name]))
        kept.append(device)
    return structs.replace(chosen, devices=tuple(kept))


def probe_plan(job: Job, plan: Plan) -> ProbeResult:
    machine, devices = plan.inputs.machine, plan.placement.devices
    arguments = [*job.arguments, *chosen_arguments(plan), *_layer_split_flags(plan)]
    result = run_probe(job, plan.inputs, arguments, devices, _addons(plan))
    if job.settings.devices is None:
        check_devices(result, devices, machine)
    return result


def _addons(plan: Plan) -> probe.Addons:
    inputs = plan.inputs
    projector_path = inputs.projector.path if inputs.projector else None
    if not can_be_probed(plan.config) or (inputs.draft and not inputs.draft_path):
        return probe.Addons(projector_path)
    return probe.Addons(projector_path, inputs.draft_path if inputs.draft else None, has_draft=True)


def _layer_split_flags(plan: Plan) -> list[Argument]:
    """Flags to probe -sm tensor as -sm layer, which has the same caches and graph.

    -sm tensor itself prints no memory table."""
    if plan.config.split_mode != "tensor":
        return []
    groups = [("-sm", "layer"), ("-ot", NO_PIPELINE), ("--no-op-offload",)]
    return [argument_for(*words) for words in groups]


def check_devices(result: ProbeResult, planned: Sequence[Device], machine: Machine) -> None:
    """Raises OtherDevicesError if the server skipped a GPU of the plan.

    The server chooses the GPUs itself only if the plan uses every listed device."""
    used, names = result.rows.keys() - {HOST}, tuple(device.name for device in planned)
    if (
        names == machine.listed
        and not machine.has_uncertain_device_choice
        and set() < used < set(names)
    ):
        raise OtherDevicesError(used)


def run_probe(
    job: Job,
    inputs: PlanInputs,
    arguments: Sequence[Argument],
    planned: Sequence[Device],
    addons: probe.Addons = probe.NO_ADDONS,
) -> ProbeResult:
    """Runs the probe, whose log is verbose, with full GPUs hidden."""
    server, machine = job.server(), inputs.machine
    shards = [*shard_names(inputs.path or ""), *split_paths(job.settings.shards)]
    hardware = [(device.name, device.description) for device in machine.as_listed]
    full = [device.name for device in machine.as_listed if not device.can_open]
    if not full:
        return probe.measure(server, shards, arguments, hardware, addons)
    if needed := [device.name for device in planned if not device.can_open]:
        raise ProbeError(f"cannot open {needed[0]}, which is full")
    hidden = hide(full, machine, server.environment)
    environment = {**server.environment, **hidden.variables}
    # Pass --device, or -mg and -ts would index the visible GPUs instead.
    named = [argument_for("--device", ",".join(device.name for device in planned) or "none")]
    if job.settings.split_mode == "none":
        named.append(argument_for("-mg", "0" if planned else "-1"))
    replaced = {argument.setting for argument in named}
    kept = [argument for argument in arguments if argument.setting not in replaced]
    renamed = hidden.renamed([*kept, *named])
    key = [*hardware, sorted(hidden.new_names)]
    result = probe.measure(replace(server, environment=environment), shards, renamed, key, addons)
    return result.renamed({new: old for old, new in hidden.new_names.items()})
