"""Keeps an automatic context the same from one start to the next, for --slot-save-path.

A saved conversation loads only into a context that holds it. So the context is the one that this
machine gets on a usual day, and with less free memory, weights go to RAM instead. Only where that
would be far slower is the context shortened, and then not below the longest saved conversation.
"""

import contextlib
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from llamafit.hardware.idle_cards import idle_use_bytes
from llamafit.hardware.machine import MARGIN_BYTES, Device, Machine
from llamafit.hardware.ram import desktop_mac_ram
from llamafit.planner.choices import CONTEXT_STEP, given_context, stream_count
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.units import GIB, MIB, round_up

# What a desktop and its programs usually hold.
_DESKTOP_VRAM_BYTES = GIB
_DESKTOP_RAM_SHARE = 0.25
_PROBE_BYTES = 256 * MIB  # under --vram, for what a probe may find beyond the estimate
_MOST_SLOWDOWN = 2.0

# llama_state_seq_save_file starts with this word, a version, and the number of tokens.
_FILE_START, _FILE_MAGIC = struct.Struct("<III"), 0x67677371


def set_steady_context(inputs: PlanInputs, limits: SearchLimits = NO_LIMITS) -> PlanInputs:
    """Return the inputs with such a context, or as they are if they need none."""
    if not inputs.settings.slot_save_path or given_context(inputs) or not inputs.generates:
        return inputs
    usual = best_plan(replace(inputs, machine=_on_a_usual_day(inputs.machine)), limits)
    return replace(inputs, steady_context=usual.context) if usual else inputs


def plan_for_saved_slots(inputs: PlanInputs, make_plan: Callable[[PlanInputs], Plan]) -> Plan:
    """Return the plan with the steady context, if these inputs need one and the memory allows."""
    steady = set_steady_context(inputs)
    plan, usual_context = make_plan(steady), steady.steady_context
    if not usual_context or (plan.fits and plan.fully_offloaded):
        return plan
    automatic = make_plan(inputs)
    if plan.fits and (not automatic.fits or automatic.speedup_over(plan) <= _MOST_SLOWDOWN):
        return plan
    tokens = _longest_saved_tokens(inputs.settings.slot_save_path or "")
    saved_context = min(round_up(tokens + 1, CONTEXT_STEP) * stream_count(inputs), usual_context)
    plan = automatic
    if saved_context > automatic.context:
        for_saved = make_plan(replace(inputs, steady_context=saved_context))
        plan = for_saved if for_saved.fits else automatic
    if plan.is_refused or plan.context >= usual_context:
        return plan
    outcome = "The saved slots still fit."
    if plan.context < saved_context:
        outcome = (
            f"A saved slot of {tokens:,} tokens loads only after a start with more free memory."
        )
    return plan.add_warning(
        f"Too little memory is free for the usual context of {usual_context:,} tokens. {outcome}"
    )


def _longest_saved_tokens(folder: str) -> int:
    longest = 0
    with contextlib.suppress(OSError):
        for path in filter(Path.is_file, Path(folder).iterdir()):
            with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
                magic, _, tokens = _FILE_START.unpack(file.read(_FILE_START.size))
                if magic == _FILE_MAGIC:
                    longest = max(longest, tokens)
    return longest


def _on_a_usual_day(machine: Machine) -> Machine:
    """The machine with the user's limits, and with nothing that changes between starts."""
    ram_bytes = machine.ram_bytes
    if not machine.ram_given:
        ram_bytes = int(machine.ram_total_bytes * (1 - _DESKTOP_RAM_SHARE))
    unused_bytes = None
    if machine.unused_ram_bytes is not None:
        unused_bytes = desktop_mac_ram(machine.ram_total_bytes).unused_bytes
    return structs.replace(
        machine,
        devices=tuple(_usual_device(device, machine) for device in machine.devices),
        others=tuple(_usual_device(device, machine) for device in machine.others),
        ram_bytes=ram_bytes,
        detected_ram_bytes=None,
        unused_ram_bytes=unused_bytes,
        other_servers=(),
        commit_bytes=None,
        reserved_bytes=0,
        measurements=(),
    )


def _usual_device(device: Device, machine: Machine) -> Device:
    if device.limited:
        return structs.replace(device, free_bytes=max(device.free_bytes - _PROBE_BYTES, 0))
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
