"""What holds for every plan, on seeded random machines and pins."""

import itertools
import random
from dataclasses import replace

import pytest

from llamafit.memory.account import Account
from llamafit.memory.setup import Placement
from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.planner.evaluate import complete
from llamafit.planner.policy import solve
from llamafit.server.arguments import to_request
from llamafit.server.choices import choices
from llamafit.server.command import build_command
from llamafit.server.dialect import Dialect
from llamafit.units import GIB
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
    "--cache-ram 1000", "--ctx-checkpoints 3", "-nkvo", "--swa-full", "-ts 1", "--no-mmap",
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
    dialect = Dialect(late=rng.random() < 0.3)
    setup = support.setup(rng.choice(MODELS), random_machine(rng, rng.randint(0, 4)), pins, dialect)
    plan, asked = solve(setup), setup.request

    limits = {
        device.name: device.free_bytes - device.margin_bytes for device in setup.machine.devices
    }
    limits["host"] = setup.machine.ram_bytes
    taken = {
        name: sum(n for (place, _), n in plan.tally.items() if place == name) for name in limits
    }
    assert plan.fits == all(taken[name] <= limits[name] for name in limits)

    argv = build_command("", dialect, support.arguments(pins), choices(plan)).argv()[1:]
    assert argv[: len(pins.split())] == pins.split()
    served = to_request(support.arguments(argv))
    assert served.overrides[: len(asked.overrides)] == asked.overrides
    for field, value in vars(asked).items():
        assert value is None or field == "overrides" or getattr(served, field) == value
    settings = plan.settings
    assert (served.context, served.type_k, served.type_v, served.slots) == settings[:4]
    assert (served.checkpoints, served.cache_ram_mib) == plan.limits
    if setup.machine.devices:
        assert min(served.gpu_layers, setup.units) == plan.gpu_units


@pytest.mark.parametrize("seed", range(200))
def test_more_memory_is_never_slower(seed):
    rng = random.Random(seed)
    pins = f"-c {rng.choice([4096, 32768])} -ctk {rng.choice(['f16', 'q8_0'])} -np 1 -ub 512"
    name, small = rng.choice(MODELS), random_machine(rng, rng.randint(1, 3), 1, 10)
    devices, index = list(small.devices), rng.randrange(len(small.devices))
    more = int(rng.choice([0.05, 0.5, 4]) * GIB)
    devices[index] = replace(devices[index], free_bytes=devices[index].free_bytes + more)
    large = replace(small, devices=tuple(devices), ram_bytes=small.ram_bytes + rng.choice([0, GIB]))
    before, after = (solve(support.setup(name, machine, pins)) for machine in (small, large))
    assert not before.fits or (after.fits and after.token_s <= before.token_s * (1 + 1e-6))


def brute_force_s(plan):
    """Every split and every set of moved tensors, at the first of the policy's steps that fits."""
    setup = plan.setup
    account, devices, units = Account(setup, plan.settings), setup.machine.devices, setup.units
    experts, dense = setup.layout.experts, setup.layout.dense

    def subsets(pieces):
        return [c for n in range(len(pieces) + 1) for c in itertools.combinations(pieces, n)]

    steps = [(0, [()]), (0, subsets(experts))]
    for first in range(units):
        on_gpu = [tuple(p for p in pieces if p.unit >= first) for pieces in (experts, dense)]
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
                    complete(account, Placement(*zip(*used, strict=True), first, moved))
                    for moved in movings
                )
                times += [other.token_s for other in plans if other.fits]
        if times:
            return min(times)
    return complete(account, Placement((), (), units)).token_s


@pytest.mark.parametrize("seed", range(40))
def test_within_two_percent_of_brute_force(tmp_path, seed):
    rng = random.Random(seed)
    dims = Dims(3, 8192, rng.choice([28672, 65536]), 64, 8, 128, 32768)
    experts = rng.choice([None, Experts(64, 8, 2048), Experts(128, 4, 1024)])
    (path,) = archs.qwen3("Small", Vocab("gpt2", 2048, 1700), dims, experts).write(
        tmp_path / "m.gguf"
    )
    machine = random_machine(rng, rng.randint(1, 2), 1.2, 3.2)
    plan = solve(support.setup(read_model("m", read_parts(str(path))), machine, "-c 4096 -ctk f16"))
    assert plan.fits and plan.token_s <= 1.02 * brute_force_s(plan)
