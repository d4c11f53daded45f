"""What is true of every plan, on seeded random machines and user settings."""

import itertools
import os
import random

import pytest

import llamafit
from llamafit.launch.flags import chosen_arguments
from llamafit.llamacpp.arguments import to_settings
from llamafit.llamacpp.command import build_command
from llamafit.llamacpp.newest_build import newest_build
from llamafit.llamacpp.settings import Settings
from llamafit.memory.placement import Placement
from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.planner.decisions import solve
from llamafit.planner.evaluate import evaluation_of, plan_placement
from tests import stored_builds, support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims, Experts
from tests.lab.hollow.vocab import Vocab
from tests.planner.random_cases import MODELS, USER_SETTINGS, random_line, random_machine

SEEDS = int(os.environ.get("PLAN_SEEDS", "40"))  # set it higher for a longer search


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_plan_stays_within_its_pools_and_keeps_the_users_settings(seed):
    rng = random.Random(seed)
    flags = " ".join(rng.sample(USER_SETTINGS, rng.randint(0, 3)))
    build = stored_builds.capabilities("debian") if rng.random() < 0.3 else newest_build()
    inputs = support.inputs(
        rng.choice(MODELS), random_machine(rng, rng.randint(0, 4)), flags, build
    )
    plan, asked = solve(inputs), inputs.settings

    limits = {
        device.name: device.free_bytes - device.margin_bytes for device in inputs.machine.devices
    }
    limits["host"] = inputs.machine.ram_bytes
    taken = {
        name: sum(n for (place, _), n in plan.usage.items() if place == name) for name in limits
    }
    assert plan.fits == all(taken[name] <= limits[name] for name in limits)

    argv = build_command([""], build, support.arguments(flags), chosen_arguments(plan)).argv()[1:]
    assert argv[: len(flags.split())] == flags.split()
    served = to_settings(support.arguments(argv))
    overrides = asked.override_tensor
    assert served.override_tensor[: len(overrides)] == overrides
    for setting in (
        a.setting for a in support.arguments(flags) if a.setting != Settings.override_tensor
    ):
        assert served.get(setting) == asked.get(setting)
    cache = served.ctx_size, served.cache_type_k, served.cache_type_v, served.parallel
    assert cache == plan.candidate[:4]
    assert (served.ctx_checkpoints, served.cache_ram) == plan.limits or plan.unreserved_limits
    if inputs.machine.devices:
        assert min(served.gpu_layers, inputs.model.layer_count) == plan.gpu_layers


def memory_of(plan):
    return {
        p["name"]: {i["kind"]: i["bytes"] for i in p["items"]} for p in plan["pools"] if p["items"]
    }


@pytest.mark.parametrize("seed", range(SEEDS // 5))
@pytest.mark.usefixtures("cli")
def test_an_emitted_command_plans_to_the_same_memory(seed):
    rng = random.Random(seed)
    name, flags = random_line(rng)
    cards = [f"{rng.choice([4, 6, 8, 12, 24])}G" for _ in range(rng.randint(1, 3))]
    first = llamafit.plan(support.zoo(name), flags.split(), gpu=cards, ram="64G")
    ubatch = [] if "-ub" in first.argv else ["-ub", "512"]  # what the server then takes
    again = llamafit.plan(None, [*first.argv[1:], *ubatch], gpu=cards, ram="64G")
    assert again.fits == first.fits
    if not first.fits:
        return
    planned, given = memory_of(first.to_dict()), memory_of(again.to_dict())
    if "-ot" in first.argv:  # the search makes room for the largest tensor that it might move
        main_gpu = next(iter(planned))
        assert given[main_gpu].pop("compute") <= planned[main_gpu].pop("compute")
    if "q8_0" in first.argv:  # only a type or a context that llamafit chose has room for a shift
        for place in planned:
            assert given[place].pop("scratch", 0) <= planned[place].pop("scratch", 0)
    assert given == planned


def brute_force_s(plan):
    """Every split and every set of moved tensors, at the first step that fits."""
    inputs = plan.inputs
    evaluation, devices, units = (
        evaluation_of(inputs, plan.candidate),
        inputs.machine.devices,
        inputs.model.layer_count,
    )
    experts, dense = plan.config.layout.experts, plan.config.layout.dense

    def subsets(pieces):
        return [c for n in range(len(pieces) + 1) for c in itertools.combinations(pieces, n)]

    steps = [(0, [()]), (0, subsets(experts))]
    for first in range(units):
        on_gpu = [tuple(p for p in pieces if p.layer >= first) for pieces in (experts, dense)]
        steps.append(
            (
                first,
                [on_gpu[0] + some for some in subsets(on_gpu[1])] if dense else subsets(on_gpu[0]),
            )
        )
    for first, movings in steps:
        times = []
        for counts in itertools.product(range(units + 1), repeat=len(devices)):
            if sum(counts) == units - first:
                used = [pair for pair in zip(devices, counts, strict=True) if pair[1]]
                plans = (
                    plan_placement(evaluation, Placement(*zip(*used, strict=True), first, moved))
                    for moved in movings
                )
                times += [other.speed.turn_seconds for other in plans if other.fits]
        if times:
            return min(times)
    return plan_placement(evaluation, Placement((), (), units)).speed.turn_seconds


@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_within_two_percent_of_brute_force(tmp_path, seed):
    rng = random.Random(seed)
    dims = Dims(3, 8192, rng.choice([28672, 65536]), 64, 8, 128, 32768)
    experts = rng.choice([None, Experts(64, 8, 2048), Experts(128, 4, 1024)])
    (path,) = archs.qwen3("Small", Vocab("gpt2", 2048, 1700), dims, experts).write(
        tmp_path / "m.gguf"
    )
    machine = random_machine(rng, rng.randint(1, 2), 1.2, 3.2)
    plan = solve(
        support.inputs(read_model("m", read_parts(str(path))), machine, "-c 4096 -ctk f16")
    )
    assert plan.fits and plan.speed.turn_seconds <= 1.02 * brute_force_s(plan)
