"""Checks before planning: rejects contradictory settings, and -ot patterns that are too slow.

Settings may contradict each other, the model or the machine.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence

from llamafit.errors import CannotPlanError, InputError, OptionError
from llamafit.hardware.machine import Device, Machine
from llamafit.launch.draft_checks import check_draft_devices
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.llamacpp.secrets import masked
from llamafit.llamacpp.values import Override
from llamafit.memory.weights import place_of
from llamafit.model.drafts import MTP, can_run_mtp
from llamafit.model.shape import Model
from llamafit.planner.choices import uses_flash
from llamafit.planner.inputs import PlanInputs, draft_kinds

LIMIT_S = 2.0  # of CPU time; a normal pattern takes milliseconds on the largest model
_MAX_SAFE_REPEATS = 2
_MAX_SAFE_GROUPS = 4
_WALL_LIMIT_S = 10

# `re` has no timeout, so the patterns run in a subprocess that kills itself at the limit.
_MATCH_SCRIPT = """
import faulthandler, json, re, signal, sys
patterns, names, limit, wall_limit = json.load(sys.stdin)
faulthandler.dump_traceback_later(wall_limit, exit=True)
if hasattr(signal, "setitimer"):
    signal.setitimer(signal.ITIMER_VIRTUAL, limit)
for pattern in patterns:
    print("begun", flush=True)
    list(map(re.compile(pattern).search, names))
"""


def check_inputs(inputs: PlanInputs, force: bool) -> None:
    settings = inputs.settings
    _check_users(inputs)
    _check_settings(inputs, force)
    if not force:
        _check_drafting(inputs)
    draft, machine = inputs.draft or inputs.model, inputs.machine
    _check_pattern_speed(settings.override_tensor, inputs.model, "-ot")
    _check_pattern_speed(settings.override_tensor_draft, draft, "-otd")
    _check_buffers(settings.override_tensor, inputs.model, machine.devices, machine)
    _check_buffers(settings.override_tensor_draft, draft, machine.all_devices, machine)
    if not force:
        check_draft_devices(inputs)  # last, since it matches the patterns


def _check_users(inputs: PlanInputs) -> None:
    users, settings = inputs.users, inputs.settings
    if not users:
        return
    clashes = {
        "-np": settings.parallel not in (None, users.conversations),
        "-c": users.context is not None and settings.ctx_size is not None,
        "-kvu": bool(settings.kv_unified),
        "--kv-unified-per-slot": settings.kv_unified_per_slot is not None,
    }
    for flag, is_clash in clashes.items():
        if is_clash:
            raise OptionError(
                f"--users gives each conversation a slot and a context, and {flag} says otherwise. "
                "Leave one of them out, from the environment and llama.cpp's config.ini too."
            )


def _check_drafting(inputs: PlanInputs) -> None:
    """Rejects draft settings that the server would reject only after loading the weights."""
    if inputs.model.traits.draft_kind:
        raise InputError("this file is a draft. Name its model, and pass this file with -md.")
    if MTP in draft_kinds(inputs) and not can_run_mtp(inputs.draft or inputs.model):
        raise InputError(
            f"--spec-type {MTP} needs NextN blocks, and the {'draft' if inputs.draft else 'model'} "
            "has none. Pass the model's MTP file with -md, or leave the flag out."
        )


def _check_buffers(
    overrides: Iterable[Override], model: Model, in_use: Sequence[Device], machine: Machine
) -> None:
    """The server refuses an unknown device at once, and an unused one only if it gets a tensor."""
    names = [device.name for device in in_use]
    for pattern, buffer in overrides:
        if (place := place_of(buffer)) in (*names, HOST):
            continue
        exists = any(device.name == place for device in machine.all_devices)
        if not exists or any(re.search(pattern, tensor.name) for tensor in model.tensors):
            accepted = ", ".join([*names, "CPU"])
            raise InputError(f"-ot names {buffer}, which is not in use here. It takes {accepted}.")


def _check_settings(inputs: PlanInputs, force: bool) -> None:
    settings = inputs.settings
    if settings.split_mode == "tensor" and not uses_flash(inputs) and not force:
        raise InputError(
            "-sm tensor needs flash attention, which is off. Use -sm layer, or -fa on."
        )
    type_v = settings.cache_type_v or "f16"
    if is_quantized(type_v) and not uses_flash(inputs) and not force:
        raise InputError(
            f"-ctv {type_v} needs flash attention, which is off. Use -ctv f16 or -fa on."
        )


def _check_pattern_speed(overrides: Iterable[Override], model: Model, flag: str) -> None:
    """Raises CannotPlanError if a pattern takes too long to match the model's tensor names."""
    risky = [pattern for pattern, _ in overrides if _may_backtrack(pattern)]
    if risky and (slow := _first_slow(risky, [tensor.name for tensor in model.tensors])):
        raise CannotPlanError(
            f"the {flag} pattern '{masked(slow)}' takes too long to match, and may "
            "stall llama-server too. Use fewer repeats, and none inside another as in (.*)*."
        )


def _may_backtrack(pattern: str) -> bool:
    return (
        bool(re.search(r"\)[*+{]", pattern))
        or len(re.findall(r"(?<!\\)[*+?{]", pattern)) > _MAX_SAFE_REPEATS
        or pattern.count("(") > _MAX_SAFE_GROUPS
    )


def _first_slow(patterns: list[str], names: list[str]) -> str | None:
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _MATCH_SCRIPT],
            input=json.dumps([patterns, names, LIMIT_S, _WALL_LIMIT_S]),
            capture_output=True,
            text=True,
        )
    except OSError:
        return None  # an embedded Python has no executable to start
    begun = len(trial.stdout.split())
    return patterns[begun - 1] if trial.returncode and begun else None
