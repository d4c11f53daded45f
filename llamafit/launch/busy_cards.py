"""The hint for a busy card: which programs hold its memory, and what closing them would gain."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from llamafit.advice import Advice, Warn
from llamafit.hardware.idle_cards import idle_use_bytes
from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.programs import Program, programs_on
from llamafit.launch.record import launches
from llamafit.planner import choices
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.units import GIB, MIB

_LEAST_BUSY_BYTES = 512 * MIB
_DESKTOP_BYTES = GIB  # on Windows, of the memory whose users are not known
_MOST_PROGRAMS = 3
_LEAST_SPEEDUP, _LEAST_CONTEXT_GAIN = 1.1, 1.5


class BusyCard(NamedTuple):
    name: str
    size_bytes: int  # that closing the programs would free
    programs: list[Program]  # empty if the system does not name them


def busy_card_hint(plan: Plan) -> Iterator[Advice]:
    machine = plan.inputs.machine
    if _has_nothing_to_gain(plan) or not (cards := busy_cards(machine)):
        return
    better = best_plan(replace(plan.inputs, machine=after_closing(machine, cards)))
    if better and _is_worth_it(plan, better):
        yield Advice(Warn.BUSY_CARDS, cards=cards, plan=plan, better=better)


def busy_cards(machine: Machine) -> list[BusyCard]:
    if not machine.parts:  # it was described, and not detected
        return []
    return [card for device in machine.devices if (card := _as_busy_card(device, machine))]


def _has_nothing_to_gain(plan: Plan) -> bool:
    wanted = choices.given_context(plan.inputs) or choices.largest_context(plan.inputs)
    return plan.fits and plan.fully_offloaded and plan.context >= wanted


def _as_busy_card(device: Device, machine: Machine) -> BusyCard | None:
    if device.integrated or device.limited or device.traits.is_remote:
        return None
    # Other llamafit servers get a hint of their own.
    claimed = sum(server.claimed_bytes.get(device.name, 0) for server in machine.other_servers)
    taken_bytes = device.total_bytes - device.free_bytes - claimed
    used_bytes = taken_bytes - device.context_bytes
    if used_bytes < _LEAST_BUSY_BYTES:
        return None
    own_pids = {pid for launch in launches() if launch.process() for pid in launch.pids()}
    programs = programs_on(device, machine.all_devices, own_pids)
    if programs is None:
        desktop_bytes = _DESKTOP_BYTES if machine.is_windows else 0
        size_bytes = taken_bytes - idle_use_bytes(device, device.total_bytes) - desktop_bytes
        return BusyCard(device.name, size_bytes, []) if size_bytes >= _LEAST_BUSY_BYTES else None
    largest = programs[:_MOST_PROGRAMS]
    size_bytes = min(sum(program.size_bytes for program in largest), used_bytes)
    return BusyCard(device.name, size_bytes, largest) if largest else None


def after_closing(machine: Machine, cards: list[BusyCard]) -> Machine:
    freed = {card.name: card.size_bytes for card in cards}
    devices = []
    for device in machine.devices:
        if size_bytes := freed.get(device.name):
            device = structs.replace(
                device, free_bytes=device.free_bytes + size_bytes, can_open=True
            )
        devices.append(device)
    return structs.replace(machine.add_commit(sum(freed.values())), devices=tuple(devices))


def _is_worth_it(plan: Plan, better: Plan) -> bool:
    is_faster = better.speedup_over(plan) >= _LEAST_SPEEDUP
    return not plan.fits or is_faster or better.context >= plan.context * _LEAST_CONTEXT_GAIN
