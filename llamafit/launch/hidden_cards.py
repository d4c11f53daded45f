"""Hides cards from a server whose verbose log would open them all, used or not.

Opening a CUDA or ROCm card takes some of its memory, which a program on a full card may need.
Hiding one renumbers the others, so the device names in the arguments are translated.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.nvidia import visible_devices_variables
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan

_VERBOSE_LEVEL = 4
_DEVICE_SETTINGS = (
    Settings.devices,
    Settings.devices_draft,
    Settings.mmproj_device,
    Settings.override_tensor,
    Settings.override_tensor_draft,
)


class HiddenCards(NamedTuple):
    variables: Mapping[str, str] = {}  # that hide them
    new_names: Mapping[str, str] = {}  # of the other cards

    def renamed(self, arguments: Iterable[Argument]) -> list[Argument]:
        return [self._renamed(argument) for argument in arguments]

    def _renamed(self, argument: Argument) -> Argument:
        if argument.setting not in _DEVICE_SETTINGS:
            return argument
        by_lower = {old.lower(): new for old, new in self.new_names.items()}
        words = tuple(
            re.sub(r"[A-Za-z]+\d+", lambda name: by_lower.get(name[0].lower(), name[0]), word)
            for word in argument.words
        )
        if words == argument.words:
            return argument
        return argument._replace(words=words, rewritten=True)


def hide(hidden: Sequence[str], machine: Machine, environment: Mapping[str, str]) -> HiddenCards:
    if not hidden:
        return HiddenCards()
    backend = next(device.backend for device in machine.as_listed if device.name in hidden)
    cards = [device for device in machine.as_listed if device.backend == backend]
    visible = [index for index, card in enumerate(cards) if card.name not in hidden]
    new_names = {cards[old].name: cards[new].name for new, old in enumerate(visible)}
    return HiddenCards(visible_devices_variables(visible, environment), new_names)


def log_opens_cards(settings: Settings, build: Capabilities) -> bool:
    return build.verbose_log_opens_cards and (settings.verbosity or 0) >= _VERBOSE_LEVEL


def cards_to_hide(plan: Plan) -> list[str]:
    """The unused cards that the log would open, and that have no room for that."""
    return [card.name for card in _opened_by_log(plan) if _has_no_room(card, plan.inputs)]


def cards_only_opened(plan: Plan) -> list[Device]:
    """The unused cards on which the server still has a driver context."""
    return [card for card in _opened_by_log(plan) if not _has_no_room(card, plan.inputs)]


def _opened_by_log(plan: Plan) -> list[Device]:
    inputs = plan.inputs
    if not log_opens_cards(inputs.settings, inputs.build):
        return []
    used = {pool.name for pool in plan.device_pools if pool.items}
    used.update(device.name for device in plan.placement.devices)
    cards = inputs.machine.as_listed
    return [card for card in cards if card.traits.has_cuda_kernels and card.name not in used]


def _has_no_room(card: Device, inputs: PlanInputs) -> bool:
    # With -sm none a plan has no --device unless a card is full, so -mg would count wrongly.
    is_ruled_out = card.limited and not card.free_bytes and inputs.settings.split_mode != "none"
    return is_ruled_out or not card.can_open
