"""When a plan is probed, and what happens when it cannot be."""

from dataclasses import replace

from llamafit.core.errors import InputError
from llamafit.core.machine import Machine
from llamafit.core.probe_result import ProbeResult
from llamafit.core.units import GIB
from llamafit.launch import device_check
from llamafit.launch.flags import NO_PIPELINE, chosen_arguments
from llamafit.launch.job import Job
from llamafit.model import ollama
from llamafit.model.files import shard_names
from llamafit.model.sources import ModelFiles
from llamafit.planner.confirm import confirmed, unconfirmed
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.server import probe
from llamafit.server.arguments import Argument
from llamafit.server.command import argument_for


def probed_plan(job: Job, files: ModelFiles, inputs: PlanInputs) -> Plan:
    path = files.model.path
    is_ollamas = ollama.is_blob(path or "")
    if is_ollamas and not job.options.force:
        ollama.check_loadable("this model", files.model.header)
    is_described = job.options.pretend or not job.found.server
    if not job.build.can_probe and (job.found.described or not is_described):
        return unconfirmed(
            inputs, "This llama-server is too old for a probe; update it if you can."
        )
    if is_described or job.options.no_probe:
        return unconfirmed(inputs)
    if not path:
        return unconfirmed(inputs, "The model is not downloaded, so there is no probe.")
    if full := _full_but_counted_on(inputs):
        return replace(unconfirmed(inputs), notes=(f"There is no probe while {full} is full.",))
    try:
        return _confirmed_with_devices(job, path, inputs)
    except probe.RefusedError as error:
        if is_ollamas and not job.options.force:
            raise InputError(f"{error} {ollama.MAY_BE_OWN_FORMAT}") from None
        if not job.options.force:
            raise
        return unconfirmed(inputs, f"Starting though {error}")


def _full_but_counted_on(inputs: PlanInputs) -> str | None:
    """With --alone or --vram, a plan may count on a card that cannot be opened now."""
    full = (device for device in inputs.machine.devices if not device.can_open)
    return next((device.name for device in full if device.free_bytes > GIB), None)


def _confirmed_with_devices(job: Job, path: str, inputs: PlanInputs) -> Plan:
    def confirmed_on(machine: Machine) -> Plan:
        # The same inputs are not searched again.
        on_it = inputs if machine is inputs.machine else replace(inputs, machine=machine)
        return confirmed(on_it, lambda plan: probe_plan(job, path, plan))

    machine = device_check.surveyed(job, shard_names(path), inputs.machine)
    try:
        return confirmed_on(machine)
    except device_check.OtherDevicesError as error:
        # The new plan names its devices, so the server cannot choose otherwise again.
        return confirmed_on(device_check.with_servers_choice(job, machine, error.used))


def probe_plan(job: Job, model_path: str, plan: Plan) -> ProbeResult:
    machine, devices = plan.inputs.machine, plan.placement.devices
    arguments = [*job.arguments, *chosen_arguments(plan), *_as_split_by_layer(plan)]
    result = device_check.measure(job, shard_names(model_path), arguments, machine, devices)
    if job.request.placement.devices is None:
        device_check.check_devices(result, devices, machine)
    return result


def _as_split_by_layer(plan: Plan) -> list[Argument]:
    """-sm tensor prints no table. A split by layer has the same caches and the same graph."""
    if plan.config.split_mode != "tensor":
        return []
    groups = [("-sm", "layer"), ("-ot", NO_PIPELINE), ("--no-op-offload",)]
    return [argument_for(*words) for words in groups]
