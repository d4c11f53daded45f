"""Hints: causes other than the hardware that keep a model from fitting or being fully offloaded.

Each possible cause is removed in turn, and is reported only if the plan then improves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from llamafit.advice import Advice, Warn
from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.selection import given_evidence, set_kind
from llamafit.launch.busy_cards import busy_card_hint
from llamafit.launch.job import Job
from llamafit.launch.probing import relist_devices
from llamafit.llamacpp.settings import Settings
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.units import MIB, round_up

_WIRED_STEP_BYTES = 512 * MIB


def add_hints(job: Job, plan: Plan) -> Plan:
    found = list(_assumed_carve_outs(plan)) if plan.fits else []
    if not (plan.fits and plan.fully_offloaded):
        found += [*_guessed_gpu_kinds(job, plan), *_other_servers(plan), *_metal_limit(plan)]
    found += [*busy_card_hint(plan), *_commit_limit(plan)]
    return replace(plan, hints=tuple(found))


def _better_plan_on(plan: Plan, machine: Machine) -> Plan | None:
    """The plan for the same context on `machine`, if it newly fits or is newly fully offloaded."""
    inputs = replace(plan.inputs, machine=machine)
    other = best_plan(inputs.change_settings({Settings.ctx_size: plan.candidate.context}))
    if other and (
        not plan.fits or (other.fully_offloaded and other.ram_weight_bytes < plan.ram_weight_bytes)
    ):
        return other
    return None


def _guessed_gpu_kinds(job: Job, plan: Plan) -> Iterator[Advice]:
    """Hints for GPUs that were guessed to be integrated or discrete, if the opposite would help."""
    if _has_value_for_each_card(job):  # the values would no longer match the GPUs
        return
    machine = plan.inputs.machine
    guessed = [device for device in machine.as_listed if device.kind_is_guessed]
    for integrated in (True, False):
        alike = [device for device in guessed if device.integrated == integrated]
        devices = [
            set_kind(device, not integrated, given_evidence(not integrated))
            if device in alike
            else device
            for device in machine.as_listed
        ]
        if alike and _better_plan_on(plan, relist_devices(job, machine, devices)):
            names = ",".join(device.name for device in alike)
            yield Advice(Warn.GUESSED_GPU_KIND, names=names, integrated=integrated)


def _has_value_for_each_card(job: Job) -> bool:
    lists = (job.options.vram, job.settings.tensor_split or (), job.settings.fit_target or ())
    return any(len(values) > 1 for values in lists)


def _assumed_carve_outs(plan: Plan) -> Iterator[Advice]:
    """Hints for a plan that fits only because of a carve-out whose size was assumed."""
    if plan.host.planned_bytes <= plan.inputs.machine.ram_bytes:
        return
    for device in plan.placement.devices:
        found = device.carve_out
        if found and found.evidence.source == "assumed" and not device.limited:
            yield Advice(Warn.GUESSED_CARVE_OUT, name=device.name, size_bytes=found.total_bytes)


def _other_servers(plan: Plan) -> Iterator[Advice]:
    """A hint that names the other llamafit server, or servers, whose memory the plan needs."""
    machine = plan.inputs.machine
    largest_first = sorted(machine.other_servers, key=lambda s: -sum(s.claimed_bytes.values()))
    if not largest_first or not _better_plan_on(plan, machine.without(largest_first)):
        return
    for other_server in largest_first:
        if len(largest_first) == 1 or _better_plan_on(plan, machine.without([other_server])):
            yield Advice(Warn.SERVER_IN_THE_WAY, server=other_server, shortfalls=plan.shortfalls)
            return
    yield Advice(Warn.SERVERS_IN_THE_WAY, servers=largest_first)


def _commit_limit(plan: Plan) -> Iterator[Advice]:
    machine = plan.inputs.machine
    if machine.commit_bytes is None or not plan.host.is_nearly_full:
        return
    unlimited = replace(
        plan, inputs=replace(plan.inputs, machine=structs.replace(machine, commit_bytes=None))
    )
    if unlimited.host.available_bytes > plan.host.available_bytes:
        yield Advice(Warn.COMMIT_LIMIT, size_bytes=machine.commit_bytes)


def _metal_limit(plan: Plan) -> Iterator[Advice]:
    machine = plan.inputs.machine
    device = _apple_gpu(machine.devices)
    if not device or device.free_bytes >= machine.ram_bytes:
        return
    raised = structs.replace(device, free_bytes=machine.ram_bytes)
    devices = tuple(raised if other is device else other for other in machine.devices)
    better = _better_plan_on(plan, structs.replace(machine, devices=devices))
    if better and better.fully_offloaded:
        pool = next(pool for pool in better.device_pools if pool.name == device.name)
        needed_bytes = pool.planned_bytes + pool.margin_bytes + device.reserved_bytes
        yield Advice(
            Warn.METAL_LIMIT,
            limit_bytes=device.free_bytes + device.reserved_bytes,
            needed_mib=round_up(needed_bytes, _WIRED_STEP_BYTES) // MIB,
        )


def _apple_gpu(devices: Sequence[Device]) -> Device | None:
    on_metal = (device for device in devices if device.traits.has_working_set_limit)
    return next((device for device in on_metal if device.integrated and not device.limited), None)
