"""Seeded models, machines and user settings, for the tests of the planner's properties."""

import functools
import random
import shlex
from dataclasses import replace

from msgspec import structs

from llamafit.hardware.measurements import LoadedProfile
from llamafit.launch.job import read_job
from llamafit.launch.steps import plan_launch
from llamafit.llamacpp.newest_build import newest_build
from llamafit.options import OPTIONS, make_options
from llamafit.turn import Turn, Users
from tests import stored_builds, support

MODELS = [
    "llama-3.1-8b", "qwen3-32b", "gemma-3-12b", "gemma-4-26b-a4b", "gpt-oss-20b", "qwen3-30b-a3b",
    "glm-4.7-flash", "qwen3.5-35b-a3b", "granite-4.0-h-small", "mamba-codestral-7b",
]  # fmt: skip
ADDONS = [
    ("llama-3.1-8b", f"-md {support.zoo('llama-3.2-1b')}"),
    ("llama-3.1-8b", f"--lora {support.zoo('llama-3.1-8b-lora')}"),
    ("gemma-3-12b", f"--mmproj {support.zoo('gemma-3-12b-mmproj')}"),
    ("qwen3.6-27b-mtp", "--spec-type draft-mtp"),
    ("qwen3.6-27b-mtp", ""),
    ("qwen3.6-35b-a3b-mtp", ""),
    ("qwen3-30b-a3b", "--moe-cache-mib 1000"),
]
USER_SETTINGS = [
    "-c 20000", "-ngl 12", "-ngl 99", "-ctk q8_0", "-np 2", "-ub 1024", "-fa off", "-ncmoe 5",
    "--cache-ram 1000", "--ctx-checkpoints 3", "-nkvo", "--swa-full", "-ts 1", "--no-repack",
]  # fmt: skip


def random_machine(rng, cards, least_gib=1.5, most_gib=16):
    sizes = [rng.uniform(least_gib, most_gib) for _ in range(cards)]
    machine = support.machine(*sizes, ram_gib=rng.choice([8, 16, 64]), ram_given=True)
    devices = (
        structs.replace(d, bandwidth_gbps=rng.choice([270, 450, 1000])) for d in machine.devices
    )
    return structs.replace(machine, devices=tuple(devices))


def random_line(rng, most_settings=2):
    """A model's name and the user's flags."""
    name, addon = rng.choice([*ADDONS, *((name, "") for name in MODELS)])
    return name, " ".join(
        [addon, *rng.sample(USER_SETTINGS, rng.randint(0, most_settings))]
    ).strip()


@functools.cache
def _inputs_of_addon(name, flags):
    options = make_options({option: ["24G"] for option in OPTIONS if option.name == "--gpu"}, {})
    job = read_job([support.zoo(name), *shlex.split(flags)], options, {"PATH": ""}, LoadedProfile())
    return plan_launch(job).plan.inputs


def random_inputs(seed, cards=(0, 1, 1, 1, 2)):
    rng = random.Random(seed)
    name, flags = random_line(rng)
    build = stored_builds.capabilities("debian") if rng.random() < 0.5 else newest_build()
    machine = random_machine(rng, rng.choice(cards), most_gib=24)
    machine = structs.replace(machine, ram_given=rng.random() < 0.3)
    inputs = support.inputs(name, machine, flags, build)
    if addon := next((words for _, words in ADDONS if flags.startswith(words)), None):
        files = _inputs_of_addon(name, addon)
        inputs = replace(inputs, projector=files.projector, draft=files.draft, loras=files.loras)
    if rng.random() < 0.2:
        turn = rng.choice([Turn(200, 1000, 0), Turn(16384, 256, 4096)])
        inputs = replace(inputs, turn=turn, turn_is_given=True)
    if rng.random() < 0.1 and "-np" not in flags and "-c " not in flags:
        inputs = replace(inputs, users=Users(3, None))
    return inputs
