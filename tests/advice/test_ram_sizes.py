"""Each size of `least` and `ram_sizes` gives what it says, when it is given back as a limit."""

import pytest

from llamafit.hardware.ram import detect_ram
from llamafit.units import GIB, MIB
from tests.support import zoo

LINES = [
    "qwen3.6-27b-mtp --gpu 3090 -c 32k",
    "qwen3-30b-a3b --gpu 3060:12G -c 16k",
    "gemma-3-12b --gpu 2x8G -c 8k --cache-ram 2000",
    "llama-3.1-8b --unified M2:24G -c 8k",
    "llama-3.2-1b --device none -c 8k",
    "nomic-embed-text-v1.5 --gpu 8G -c 2k",
]


@pytest.fixture
def explain(cli):
    def run(line, *more):
        name, *words = line.split()
        ram = [] if "--unified" in words else ["--system-ram", "64G"]
        return cli("flags", zoo(name), *words, *ram, *more, "--json").json

    return run


def placement(plan):
    return plan["fits"], plan["context"], plan["spilled"]


def caches(plan):
    return sum(i["bytes"] for i in plan["pools"][-1]["items"] if i["kind"] == "prompt_cache")


@pytest.mark.parametrize("line", LINES)
def test_the_least_memory_keeps_the_placement(explain, line):
    plan = explain(line)
    *cards, host = (f"{pool['least'] // MIB + 1}M" for pool in plan["pools"])
    assert placement(explain(line, "--ram", host)) == placement(plan)
    if cards:
        assert placement(explain(line, "--vram", ",".join(cards))) == placement(plan)


@pytest.mark.parametrize("line", LINES[:2] + LINES[3:5])
def test_what_more_ram_buys(explain, line):
    sizes = explain(line)["ram_sizes"]
    plans = {size["gives"]: explain(line, "--ram", f"{size['ram']}B") for size in sizes}
    assert plans["runs it"]["fits"]
    assert not plans["saves a full conversation"]["warnings"][1:]
    most = plans["saves 4 conversations"]
    assert "4 full conversations" in str(most["decisions"])
    assert caches(most) == caches(explain(line, "--ram", "60G"))
    if pinned := plans.get("pins the weights for faster prompts"):
        assert "--load-mode none" in " ".join(pinned["argv"])


def test_a_containers_limit_leaves_the_plan_that_much(explain, tmp_path):
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (group / "memory.current").write_text(str(100 * MIB))
    least = explain(LINES[0])["ram_sizes"][0]
    (group / "memory.max").write_text(str(least["limit"]))
    assert least["ram"] <= detect_ram(tmp_path, "linux").usable_bytes < least["ram"] + GIB / 8
