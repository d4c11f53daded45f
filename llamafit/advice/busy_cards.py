"""Finds the cards that other programs are using, and the machine as it would be without those."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from llamafit.hardware.idle_cards import idle_use_bytes
from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.programs import Program, programs_on
from llamafit.launch.record import launches
from llamafit.text import and_list
from llamafit.units import GIB, MIB, format_size

_LEAST_BUSY_BYTES = 512 * MIB
_DESKTOP_BYTES = GIB  # on Windows, of the memory whose users are not known
_MOST_PROGRAMS = 3


class BusyCard(NamedTuple):
    name: str
    size_bytes: int  # that closing the programs would free
    programs: list[Program]  # empty if the system does not name them


def busy_cards(machine: Machine) -> list[BusyCard]:
    if not machine.parts:  # it was described, and not detected
        return []
    return [card for device in machine.devices if (card := _as_busy_card(device, machine))]


def _as_busy_card(device: Device, machine: Machine) -> BusyCard | None:
    if device.integrated or device.limited or device.traits.is_remote:
        return None
    # Other llamafit servers get a hint of their own.
    claimed = sum(server.claimed_bytes.get(device.name, 0) for server in machine.other_servers)
    taken_bytes = device.total_bytes - device.free_bytes - claimed
    used_bytes = taken_bytes - device.context_bytes
    if used_bytes < _LEAST_BUSY_BYTES:
        return None
    planned = [launch for launch in launches() if launch.reservations and launch.process()]
    own_pids = {pid for launch in planned for pid in launch.pids()}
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


def closing_would(cards: Sequence[BusyCard], gain: str) -> str:
    """Say who holds each card, and then "Closing them would" with the `gain`."""
    sentences = []
    for card in cards:
        who = and_list(map(_program_name, card.programs)) or "other programs"
        about = "" if card.programs else "About "
        sentences.append(f"{about}{format_size(card.size_bytes)} of {card.name} is held by {who}.")
    is_one = len({program.pids for card in cards for program in card.programs}) == 1
    return " ".join([*sentences, f"Closing {'it' if is_one else 'them'} would {gain}."])


def _program_name(program: Program) -> str:
    count = len(program.pids)
    which = f"PID {program.pids[0]}" if count == 1 else f"{count} processes"
    return f"{program.name} ({which})" if program.name else which
