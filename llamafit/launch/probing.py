"""When a plan is probed, and what happens when it cannot be."""

from llamafit.core.errors import InputError
from llamafit.core.probe_result import ProbeResult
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
    if job.options.pretend or not job.found.server:
        return unconfirmed(inputs)
    if not job.build.can_probe:
        return unconfirmed(
            inputs, "This llama-server is too old for a probe; update it if you can."
        )
    if job.options.no_probe:
        return unconfirmed(inputs)
    if not path:
        return unconfirmed(inputs, "The model is not downloaded, so there is no probe.")
    try:
        return confirmed(inputs, lambda plan: probe_plan(job, path, plan))
    except probe.RefusedError as error:
        if is_ollamas and not job.options.force:
            raise InputError(f"{error} {ollama.MAY_BE_OWN_FORMAT}") from None
        if not job.options.force:
            raise
        return unconfirmed(inputs, f"Starting though {error}")


def probe_plan(job: Job, model_path: str, plan: Plan) -> ProbeResult:
    hardware = [(device.name, device.description) for device in plan.inputs.machine.devices]
    arguments = [*job.arguments, *chosen_arguments(plan), *_as_split_by_layer(plan)]
    return probe.measure(job.server(), shard_names(model_path), arguments, hardware)


def _as_split_by_layer(plan: Plan) -> list[Argument]:
    """-sm tensor prints no table. A split by layer has the same caches and the same graph."""
    if plan.config.split_mode != "tensor":
        return []
    groups = [("-sm", "layer"), ("-ot", NO_PIPELINE), ("--no-op-offload",)]
    return [argument_for(*words) for words in groups]
