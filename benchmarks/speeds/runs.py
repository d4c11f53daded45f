"""Turns runs.jsonl into what the speed model takes. README.md has its keys."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from benchmarks.speeds.models import published_model
from llamafit.hardware import catalogue
from llamafit.hardware.machine import CORE_TFLOPS, Assumptions, Device, Machine
from llamafit.hardware.rates import add_catalogue_speeds, core_share
from llamafit.hardware_options import parse_ram_speed
from llamafit.llamacpp.backends import device_name
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Placement, offloaded_range
from llamafit.planner.inputs import Candidate, resolve
from llamafit.speed.timer import TurnTimer
from llamafit.turn import Turn
from llamafit.units import GIB
from tests import support

RUNS_FILE = Path(__file__).with_name("runs.jsonl")
PHASES = {"generation": "decode_tps", "prompt": "prefill_tps"}

# What the runs say in words. Where they say nothing, llamafit's own assumptions stand.
RAM_SPEEDS = {
    "DDR5-4000, four DIMMs": "DDR5-4000",
    "DDR4-3200, 4 channels": "DDR4-3200x4",
    "DDR5-4800": "DDR5-4800",
    "DDR5-5600": "DDR5-5600",
}
CORES = {
    "6 Intel P-cores, in a VM": 6,
    "Ryzen 5 7500F": 6,
    "Ryzen 9 9900X": 12,
    "Ryzen 9 9950X": 16,
    "Threadripper 3960X": 24,
}
LIKELY_GPUS = {"sm-gemma4-26b": ["RTX 4090"] * 2, "sm-gemma4-31b": ["RTX 4090"] * 2}
BUILDS_WITHOUT_FLASH = ("May 2024", "8e672ef")
BUILD = Capabilities(mixes_cache_types=True)  # every run had the kernels for its cache type

# How much a run counts in the fit. In the errors that are reported, every run counts alike.
OLD_BUILD_WEIGHT = 0.3
OLD_BUILDS = (*BUILDS_WITHOUT_FLASH, "#7676", "#8416", "before #24546")
NOT_FITTED = {
    ("grid-r9700-gemma4-rocm", "prompt"),  # that build loses 0.8 s in every micro-batch
    ("ub-3090-oss120", "prompt"),  # does not say whether its weights were pinned
    ("fn-5090", "prompt"),  # the first builds for Flash-Next were several times too slow
    ("fn-pro6000", "prompt"),
    ("fn-pro6000-48g", "prompt"),
}


class Point(NamedTuple):
    """One published speed."""

    run: dict
    phase: str
    config: Configuration
    placement: Placement
    turn: Turn

    @property
    def published_tps(self):
        return self.run[PHASES[self.phase]] / self.turn.users

    @property
    def sweep(self):
        return f"{self.run['group']} {self.phase} {self.run['gpus']}"

    @property
    def spills(self):
        return bool(self.config.overrides or self.placement.first or self.placement.moved)

    @property
    def limit(self):
        """What sets the speed: the phase, or the CPU and its RAM."""
        return "ram" if self.phase == "generation" and self.spills else self.phase

    @property
    def weight(self):
        if (self.run["group"], self.phase) in NOT_FITTED:
            return 0
        if (
            self.phase == "prompt"
            and self.config.split_mode == "tensor"
            and "flags" not in self.run
        ):
            return 0  # the link decides it, and those runs do not name theirs
        return OLD_BUILD_WEIGHT if self.run.get("build") in OLD_BUILDS else 1

    def estimated_tps(self, constants):
        speed = TurnTimer(self.config, self.turn, constants).estimate(self.placement)
        return speed.prompt_tps if self.phase == "prompt" else speed.generation_tps

    def log_error(self, constants):
        return math.log(self.estimated_tps(constants) / self.published_tps)


def all_runs():
    runs = [json.loads(line) for line in RUNS_FILE.read_text().splitlines()]
    for run in runs:
        run.setdefault("gpus", LIKELY_GPUS.get(run["group"]))
    return runs


def points_of(run):
    """None for a run that names no GPU: there is nothing to predict it from."""
    if not run["gpus"]:
        return []
    config, placement = _as_run(run)
    phases = [phase for phase, key in PHASES.items() if key in run]
    return [Point(run, phase, config, placement, _turn(run, phase)) for phase in phases]


def machine_of(run, ram_gib=128):
    devices = []
    for index, name in enumerate(run["gpus"]):
        hardware = catalogue.recognise(name)
        backend = run.get("backend", hardware.backend)
        size = catalogue.size_in_name(name) or max(hardware.memory_gib) * GIB
        device = Device(device_name(backend, index), name, size, size, backend)
        devices.append(
            structs.replace(add_catalogue_speeds(device, hardware), integrated=hardware.unified)
        )
    assumptions = Assumptions()
    if run.get("ram") in RAM_SPEEDS:
        speed = parse_ram_speed(RAM_SPEEDS[run["ram"]])
        assumptions = Assumptions(ram_gbps=speed.peak_gbps, core_share=core_share(speed))
    if run.get("cpu"):
        assumptions = replace(assumptions, cpu_tflops=CORES[run["cpu"]] * CORE_TFLOPS)
    names, ram = tuple(device.name for device in devices), ram_gib * GIB
    return Machine(tuple(devices), ram, ram, listed=names, assumptions=assumptions)


def _flags(run):
    flags = [f"-b {max(run.get('batch', 2048), run.get('ubatch', 0))}"]
    if experts := run.get("n_cpu_moe"):
        flags.append(f"-ncmoe {99 if experts == 'all' else experts}")
    if threads := run.get("threads"):
        flags.append(f"-t {threads}")
    if run.get("mmap") is False:
        flags.append("--no-mmap")
    if run.get("split_mode") == "tensor":
        flags.append("-sm tensor")
    if run.get("spec"):
        drafted = re.search(r"(\d) tokens", run["spec"])
        flags.append(f"--spec-type draft-mtp --draft-max {drafted[1] if drafted else 3}")
    return " ".join(flags)


def _as_run(run):
    """The run's own settings, with the layers dealt evenly. The planner has no part in it."""
    machine, cache_type = machine_of(run), run.get("kv_type", "f16")
    candidate = Candidate(
        context=131072,
        type_k=cache_type,
        type_v=cache_type,
        slots=run.get("users", 1),
        ubatch=run.get("ubatch", 512),
        flash=run.get("flash_attn", run.get("build") not in BUILDS_WITHOUT_FLASH),
    )
    config = resolve(support.inputs(published_model(run), machine, _flags(run), BUILD), candidate)
    first, end = offloaded_range(config, run["ngl"] if run.get("ngl", -1) >= 0 else None)
    cards = len(machine.devices)
    counts = tuple(len(range(first + index, end, cards)) for index in range(cards))
    return config, Placement(machine.devices, counts, first, pipelined=cards > 1)


def _turn(run, phase):
    prompt, note = run.get("prompt_tokens", 512), run.get("note", "")
    if phase == "generation" and "decode follows the prompt" not in note:
        prompt = 0  # llama-bench times the two apart
    reply = 512 if "tg512" in note else 128
    return Turn(prompt, reply, run.get("depth", 0), run.get("users", 1))
