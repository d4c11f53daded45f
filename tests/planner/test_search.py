"""The search finds the best score, and more hardware never makes that worse."""

import os
import random
from dataclasses import replace
from itertools import product
from math import inf

import pytest
from msgspec import structs

from llamafit.hardware.machine import Device
from llamafit.llamacpp.settings import Settings
from llamafit.planner.candidates import candidate_ranges
from llamafit.planner.evaluate import best_of, variants_for
from llamafit.planner.score import score
from llamafit.planner.search import best_plan
from llamafit.units import GIB
from tests.planner.random_cases import random_inputs

SEEDS = int(os.environ.get("SEARCH_SEEDS", "15"))  # set it higher for a longer search
ROUNDING = 1 + 1e-6
# The layers of several cards are split from coarse to fine, which can miss the very best split.
SEVERAL_CARDS = 1.01


def best_score(inputs):
    plan = best_plan(inputs)
    return score(plan).total if plan else inf


def tolerance(machine):
    return SEVERAL_CARDS if len(machine.devices) > 1 else ROUNDING


@pytest.mark.parametrize("seed", range(SEEDS))
def test_more_vram_or_ram_never_makes_the_score_worse(seed):
    inputs, rng = random_inputs(seed), random.Random(seed)
    machine, more = inputs.machine, int(rng.choice([0.05, 0.3, 1, 4]) * GIB)
    larger = [
        structs.replace(
            machine,
            ram_bytes=machine.ram_bytes + 4 * more,
            ram_total_bytes=machine.ram_total_bytes + 4 * more,
        )
    ]
    for index, card in enumerate(machine.devices):
        devices = list(machine.devices)
        devices[index] = structs.replace(
            card, free_bytes=card.free_bytes + more, total_bytes=card.total_bytes + more
        )
        larger.append(structs.replace(machine, devices=tuple(devices)))
    for other in larger:
        assert best_score(replace(inputs, machine=other)) <= best_score(inputs) * tolerance(other)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_another_card_never_makes_the_score_worse(seed):
    inputs, rng = random_inputs(seed), random.Random(seed)
    machine, size = inputs.machine, rng.choice([2, 6, 24]) * GIB
    if not machine.devices:  # there -ngl and -ts mean nothing, and with a card they bind
        inputs = inputs.change_settings({Settings.gpu_layers: None, Settings.tensor_split: None})
    name = f"CUDA{len(machine.devices)}"
    card = Device(name, "", size, size, bandwidth_gbps=rng.choice([100, 350, 1000]))
    larger = structs.replace(
        machine, devices=(*machine.devices, card), listed=(*machine.listed, name)
    )
    assert best_score(replace(inputs, machine=larger)) <= best_score(inputs) * tolerance(larger)


def other_plans(inputs, chosen):
    """Every combination of settings that fits. Where the contexts are many, the ends, those around
    the chosen one and a few at random stand for all."""
    rng = random.Random(0)
    for candidates in candidate_ranges(inputs):
        contexts = candidates.contexts
        near = sorted(contexts, key=lambda context: abs(context - chosen.base_context))[:3]
        some = {contexts[0], contexts[-1], *near, *rng.choices(contexts, k=2)}
        for context, multiple in product(some, candidates.multiples):
            variants = variants_for(inputs, candidates.candidate(context, multiple))
            if plan := best_of(inputs, variants):
                yield plan


def seconds(plan):
    return score(plan).turn_seconds + score(plan).reread_seconds


def merits(plan):
    return plan.context, -round(seconds(plan), 6), plan.candidate.type_k == "f16"


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_no_other_candidate_beats_the_chosen_one(seed):
    inputs = random_inputs(seed)
    if not (chosen := best_plan(inputs)):
        smallest = (candidates.smallest for candidates in candidate_ranges(inputs))
        assert not any(best_of(inputs, variants_for(inputs, each)) for each in smallest)
        return
    for other in other_plans(inputs, chosen):
        assert score(chosen).total <= score(other).total * tolerance(inputs.machine)
        ours, theirs = merits(chosen), merits(other)
        assert not all(a < b for a, b in zip(ours, theirs, strict=True)), other.candidate
        # One that is better in any of the three, and worse in none, gave up something else.
        if ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True)):
            penalties, other_penalties = score(chosen).penalties, score(other).penalties
            dearer = {
                name
                for name, penalty in other_penalties.items()
                if penalty > penalties.get(name, 1)
            }
            is_close = seconds(chosen) <= seconds(other) * tolerance(inputs.machine)
            assert dearer - {"context", "cache type"} or (is_close and ours[0] == theirs[0]), (
                other.candidate
            )
