"""Keeps an automatic context the same from one start to the next, for --slot-save-path.

A saved conversation loads only into a context that holds it. So the context is the one that this
machine gets on a usual day, and with less free memory, weights go to RAM instead.
"""

from dataclasses import replace

from msgspec import structs

from llamafit.hardware.idle_cards import idle_use_bytes
from llamafit.hardware.machine import MARGIN_BYTES, Device, Machine
from llamafit.planner.choices import given_context
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.units import GIB

# What a desktop and its programs usually hold.
_DESKTOP_VRAM_BYTES = GIB
_DESKTOP_RAM_SHARE = 0.25


def set_steady_context(inputs: PlanInputs, limits: SearchLimits = NO_LIMITS) -> PlanInputs:
    """Return the inputs with such a context, or as they are if they need none."""
    if not inputs.settings.slot_save_path or given_context(inputs) or not inputs.generates:
        return inputs
    usual = best_plan(replace(inputs, machine=_on_a_usual_day(inputs.machine)), limits)
    return replace(inputs, steady_context=usual.context) if usual else inputs


def warn_of_shorter_context(plan: Plan, steady: PlanInputs) -> Plan:
    if plan.is_refused or not steady.steady_context or plan.context >= steady.steady_context:
        return plan
    return plan.add_warning(
        f"Too little memory is free for the usual context of {steady.steady_context:,} tokens. "
        "A saved slot that is longer than this one's loads only after a start with more."
    )


def _on_a_usual_day(machine: Machine) -> Machine:
    """The machine with the user's limits, and with nothing that changes between starts."""
    ram_bytes = machine.ram_bytes
    if not machine.ram_given:
        ram_bytes = int(machine.ram_total_bytes * (1 - _DESKTOP_RAM_SHARE))
    return structs.replace(
        machine,
        devices=tuple(_usual_device(device, machine) for device in machine.devices),
        others=tuple(_usual_device(device, machine) for device in machine.others),
        ram_bytes=ram_bytes,
        detected_ram_bytes=None,
        commit_bytes=None,
        reserved_bytes=0,
        measurements=(),
    )


def _usual_device(device: Device, machine: Machine) -> Device:
    if device.limited:
        return device
    total_bytes = free_bytes = device.total_bytes
    if not device.integrated:
        free_bytes -= idle_use_bytes(device, total_bytes)
        free_bytes -= min(_DESKTOP_VRAM_BYTES, total_bytes // 8)
    carve_out = device.carve_out
    return structs.replace(
        device,
        free_bytes=max(free_bytes, 0),
        margin_bytes=device.margin_bytes if machine.margin_given else MARGIN_BYTES,
        carve_out=carve_out and replace(carve_out, free_bytes=carve_out.total_bytes),
        reserved_bytes=0,
        can_open=True,
    )
