"""Hints: causes other than the hardware that keep a model from fitting or being fully offloaded.

Each possible cause is removed in turn, and is reported only if the plan then improves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from llamafit.advice.busy_cards import after_closing, busy_cards, closing_would
from llamafit.advice.differences import gains
from llamafit.advice.largest_models import runs_poorly
from llamafit.hardware.machine import Device, Machine, OtherServer, place_name
from llamafit.hardware.selection import given_evidence, set_kind
from llamafit.launch.job import Job
from llamafit.launch.probing import relist_devices
from llamafit.launch.steps import ModelLaunch
from llamafit.llamacpp.settings import Settings
from llamafit.planner import choices
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change, what_if
from llamafit.units import GIB, MIB, format_size, round_up

_WIRED_STEP_BYTES = 512 * MIB
# Closing a program is suggested if that multiplies the speed or the context by this much.
_SPEEDUP_WORTH_CLOSING = 1.1
_CONTEXT_WORTH_CLOSING = 1.5


class Hint(NamedTuple):
    text: str
    is_whole_cause: bool = False  # so no smaller model is needed


def find_hints(launch: ModelLaunch) -> list[Hint]:
    plan = launch.plan
    hints = list(_assumed_carve_outs(plan)) if plan.fits else []
    if not (plan.fits and plan.fully_offloaded):
        hints += [*_guessed_gpu_kinds(launch.job, plan), *_other_servers(plan), *_metal_limit(plan)]
    return [*hints, *_busy_cards(plan), *_commit_limit(plan)]


def _better_plan_on(plan: Plan, machine: Machine) -> Plan | None:
    """Return the plan for the same context on `machine`, if it newly fits or is fully offloaded."""
    outcome = what_if(plan, Change({Settings.ctx_size: plan.context}, machine=machine))
    if not outcome:
        return None
    other = outcome.after
    if not plan.fits or (other.fully_offloaded and other.ram_weight_bytes < plan.ram_weight_bytes):
        return other
    return None


def _guessed_gpu_kinds(job: Job, plan: Plan) -> Iterator[Hint]:
    """Name the GPUs that were guessed to be integrated or discrete, if the opposite would help."""
    if _has_value_for_each_card(job):  # the values would no longer match the GPUs
        return
    machine = plan.inputs.machine
    guessed = [device for device in machine.as_listed if device.kind_is_guessed]
    for integrated in (True, False):
        alike = [device for device in guessed if device.integrated == integrated]
        devices = []
        for device in machine.as_listed:
            if device in alike:
                device = set_kind(device, not integrated, given_evidence(not integrated))
            devices.append(device)
        if alike and _better_plan_on(plan, relist_devices(job, machine, devices)):
            names = ",".join(device.name for device in alike)
            kind = "shares RAM" if integrated else "has memory of its own"
            option = "--discrete" if integrated else "--integrated"
            yield Hint(f"This rests on a guess: that {names} {kind}. If not, add {option} {names}.")


def _has_value_for_each_card(job: Job) -> bool:
    lists = (job.options.vram, job.settings.tensor_split or (), job.settings.fit_target or ())
    return any(len(values) > 1 for values in lists)


def _assumed_carve_outs(plan: Plan) -> Iterator[Hint]:
    """Say so if a plan fits only because of a carve-out whose size was assumed."""
    if plan.host.planned_bytes <= plan.inputs.machine.ram_bytes:
        return
    for device in plan.placement.devices:
        carve_out = device.carve_out
        if carve_out and carve_out.evidence.source == "assumed" and not device.limited:
            size = format_size(carve_out.total_bytes)
            yield Hint(
                f"This rests on a guess: that the firmware has set {size} aside for {device.name}. "
                "If it has not, give its limit with --vram."
            )


def _other_servers(plan: Plan) -> Iterator[Hint]:
    """Name the other llamafit server, or servers, whose memory the plan needs."""
    machine = plan.inputs.machine
    largest_first = sorted(machine.other_servers, key=lambda s: -sum(s.claimed_bytes.values()))
    if not largest_first or not _better_plan_on(plan, machine.without(largest_first)):
        return
    for server in largest_first:
        if len(largest_first) == 1 or _better_plan_on(plan, machine.without([server])):
            yield Hint(f"{_memory_of(server)} {_way_out(plan, server)}", is_whole_cause=True)
            return
    sentences = [*map(_memory_of, largest_first), "Stopping them would make room."]
    yield Hint(" ".join(sentences), is_whole_cause=True)


def _memory_of(server: OtherServer) -> str:
    who = f"PID {server.pid} ({server.summary})" if server.pid else "Another server"
    sizes = [f"{format_size(n)} of {place_name(at)}" for at, n in server.claimed_bytes.items()]
    return f"{who} is in the way, with {' and '.join(sizes)}."


def _way_out(plan: Plan, server: OtherServer) -> str:
    """Name a smaller limit if one pool is short, and the server has more than that of it."""
    if len(plan.shortfalls) == 1:
        (pool,) = plan.shortfalls
        left_bytes = server.claimed_bytes.get(pool.name, 0) - pool.short_bytes
        if left_bytes >= GIB:
            option = "--vram" if pool.device else "--ram"
            return (
                f"Stop it, or restart it with {format_size(pool.short_bytes)} less of "
                f"{place_name(pool.name)}, as with {option} {left_bytes // GIB}G."
            )
    return "Stop it, or restart it with a shorter context or a budget (--vram, --ram)."


def _busy_cards(plan: Plan) -> Iterator[Hint]:
    """Name the programs that hold a card's memory, and what closing them would gain."""
    machine = plan.inputs.machine
    wanted_context = choices.given_context(plan.inputs) or choices.largest_context(plan.inputs)
    if plan.fits and plan.fully_offloaded and plan.context >= wanted_context:
        return
    if not (cards := busy_cards(machine)):
        return
    if not (outcome := what_if(plan, Change(machine=after_closing(machine, cards)))):
        return
    better = outcome.after
    is_faster = better.speedup_over(plan) >= _SPEEDUP_WORTH_CLOSING
    if not plan.fits:
        gain = "let the model fit"
    elif is_faster or better.context >= plan.context * _CONTEXT_WORTH_CLOSING:
        gain = f"give: {', '.join(gains(plan, better))}"
    else:
        return
    yield Hint(closing_would(cards, gain), is_whole_cause=not runs_poorly(better))


def _commit_limit(plan: Plan) -> Iterator[Hint]:
    machine = plan.inputs.machine
    if machine.commit_bytes is None or not plan.host.is_nearly_full:
        return
    unlimited = replace(plan.inputs, machine=structs.replace(machine, commit_bytes=None))
    if replace(plan, inputs=unlimited).host.available_bytes > plan.host.available_bytes:
        yield Hint(
            f"Windows' commit limit leaves {format_size(machine.commit_bytes)} for VRAM and RAM "
            "together, and that bounds this plan. Enlarge the page file, or let Windows manage it."
        )


def _metal_limit(plan: Plan) -> Iterator[Hint]:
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
        needed_mib = round_up(needed_bytes, _WIRED_STEP_BYTES) // MIB
        yield Hint(
            f"Metal's limit of {format_size(device.free_bytes + device.reserved_bytes)} is what "
            "keeps the model from the GPU. To raise it until the next restart, run: "
            f"sudo sysctl iogpu.wired_limit_mb={needed_mib}"
        )


def _apple_gpu(devices: Sequence[Device]) -> Device | None:
    on_metal = (device for device in devices if device.traits.has_working_set_limit)
    return next((device for device in on_metal if device.integrated and not device.limited), None)
