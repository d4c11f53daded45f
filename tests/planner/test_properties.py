"""What holds for every plan, on seeded random machines and pins."""

import itertools
import random
from dataclasses import replace

import pytest

import llamafit
from llamafit.core.capabilities import Capabilities
from llamafit.core.units import GIB
from llamafit.launch.flags import chosen_arguments
from llamafit.memory.placement import Placement
from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.planner.decide import solve
from llamafit.planner.evaluate import complete, evaluation_of
from llamafit.server.arguments import to_request
from llamafit.server.command import build_command
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims, Experts
from tests.lab.hollow.vocab import Vocab

MODELS = [
    "llama-3.1-8b", "qwen3-32b", "gemma-3-12b", "gemma-4-26b-a4b", "gpt-oss-20b", "qwen3-30b-a3b",
    "glm-4.7-flash", "qwen3.5-35b-a3b", "granite-4.0-h-small", "mamba-codestral-7b",
]  # fmt: skip
PINS = [
    "-c 20000", "-ngl 12", "-ngl 99", "-ctk q8_0", "-np 2", "-ub 1024", "-fa off", "-ncmoe 5",
    "--cache-ram 1000", "--ctx-checkpoints 3", "-nkvo", "--swa-full", "-ts 1", "--no-repack",
]  # fmt: skip


def random_machine(rng, cards, least_gib=1.5, most_gib=16):
    sizes = [rng.uniform(least_gib, most_gib) for _ in range(cards)]
    machine = support.machine(*sizes, ram_gib=rng.choice([8, 16, 64]), ram_given=True)
    devices = (replace(d, bandwidth_gbps=rng.choice([270, 450, 1000])) for d in machine.devices)
    return replace(machine, devices=tuple(devices))


@pytest.mark.parametrize("seed", range(200))
def test_a_plan_stays_within_its_pools_and_keeps_the_pins(seed):
    rng = random.Random(seed)
    pins = " ".join(rng.sample(PINS, rng.randint(0, 3)))
    build = support.capabilities("debian") if rng.random() < 0.3 else Capabilities()
    inputs = support.inputs(rng.choice(MODELS), random_machine(rng, rng.randint(0, 4)), pins, build)
    plan, asked = solve(inputs), inputs.request

    limits = {
        device.name: device.free_bytes - device.margin_bytes for device in inputs.machine.devices
    }
    limits["host"] = inputs.machine.ram_bytes
    taken = {
        name: sum(n for (place, _), n in plan.tally.items() if place == name) for name in limits
    }
    assert plan.fits == all(taken[name] <= limits[name] for name in limits)

    argv = build_command([""], build, support.arguments(pins), chosen_arguments(plan)).argv()[1:]
    assert argv[: len(pins.split())] == pins.split()
    served = to_request(support.arguments(argv))
    overrides = asked.placement.overrides
    assert served.placement.overrides[: len(overrides)] == overrides
    for setting in (a.key for a in support.arguments(pins) if a.key != "placement.overrides"):
        assert served.get(setting) == asked.get(setting)
    cache = served.cache
    assert (cache.context, cache.type_k, cache.type_v, cache.slots) == plan.candidate[:4]
    assert served.host_caches == plan.limits
    if inputs.machine.devices:
        assert min(served.placement.gpu_layers, inputs.model.layer_count) == plan.gpu_layers


ADDONS = [
    ("llama-3.1-8b", f"-md {support.zoo('llama-3.2-1b')}"),
    ("llama-3.1-8b", f"--lora {support.zoo('llama-3.1-8b-lora')}"),
    ("gemma-3-12b", f"--mmproj {support.zoo('gemma-3-12b-mmproj')}"),
    ("qwen3.6-27b-mtp", "--spec-type draft-mtp"),
]


def memory_of(plan):
    return {
        p["name"]: {i["kind"]: i["bytes"] for i in p["items"]} for p in plan["pools"] if p["items"]
    }


@pytest.mark.parametrize("seed", range(100))
def test_an_emitted_command_plans_to_the_same_memory(seed):
    rng = random.Random(seed)
    name, addon = rng.choice([*ADDONS, *((name, "") for name in MODELS)])
    pins = " ".join([addon, *rng.sample(PINS, rng.randint(0, 2))]).split()
    cards = [f"{rng.choice([4, 6, 8, 12, 24])}G" for _ in range(rng.randint(1, 3))]
    first = llamafit.plan(support.zoo(name), pins, gpu=cards, ram="64G")
    ubatch = [] if "-ub" in first.argv else ["-ub", "512"]  # what the server then takes
    again = llamafit.plan(None, [*first.argv[1:], *ubatch], gpu=cards, ram="64G")
    assert again.fits == first.fits
    if first.fits:
        assert memory_of(again.to_dict()) == memory_of(first.to_dict())


@pytest.mark.parametrize("seed", range(200))
def test_more_memory_is_never_slower(seed):
    rng = random.Random(seed)
    pins = f"-c {rng.choice([4096, 32768])} -ctk {rng.choice(['f16', 'q8_0'])} -np 1 -ub 512"
    pins += " --mmap"  # like the others, a choice that is only made for a gain above a threshold
    name, small = rng.choice(MODELS), random_machine(rng, rng.randint(1, 3), 1, 10)
    devices, index = list(small.devices), rng.randrange(len(small.devices))
    more = int(rng.choice([0.05, 0.5, 4]) * GIB)
    devices[index] = replace(devices[index], free_bytes=devices[index].free_bytes + more)
    large = replace(small, devices=tuple(devices), ram_bytes=small.ram_bytes + rng.choice([0, GIB]))
    before, after = (solve(support.inputs(name, machine, pins)) for machine in (small, large))
    assert not before.fits or (
        after.fits and after.speed.turn_seconds <= before.speed.turn_seconds * (1 + 1e-6)
    )


def brute_force_s(plan):
    """Every split and every set of moved tensors, at the first of the policy's steps that fits."""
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
                    complete(evaluation, Placement(*zip(*used, strict=True), first, moved))
                    for moved in movings
                )
                times += [other.speed.turn_seconds for other in plans if other.fits]
        if times:
            return min(times)
    return complete(evaluation, Placement((), (), units)).speed.turn_seconds


@pytest.mark.parametrize("seed", range(40))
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
