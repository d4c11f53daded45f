"""What a machine can run, against the plans for real models' headers."""

import re

import pytest

from llamafit.model.typical import DENSE, MIXTURES, typical_model
from tests.support import zoo


def rows(result):
    """The place and the reply's first speed, by the row's name."""
    pattern = r"^  (\S+ (?:dense|MoE)) +\S+ .iB +(.+?)  .* ([\d.]+)→[\d.]+(?: +slow)?$"
    found = re.findall(pattern, result.out + result.err, re.M)
    return {name: (place, float(tps)) for name, place, tps in found}


@pytest.mark.parametrize(
    ("machine", "name", "model"),
    [
        ("--gpu 4060 --system-ram 16G", "8B dense", "llama-3.1-8b"),
        ("--gpu 4060 --system-ram 16G", "30B-A3B MoE", "qwen3-30b-a3b"),
        ("--gpu 3090 --system-ram 64G", "32B dense", "qwen3-32b"),
        ("--gpu 3090 --system-ram 64G", "30B-A3B MoE", "qwen3-30b-a3b"),
        ("--gpu 3090 --system-ram 64G", "120B-A10B MoE", "glm-4.5-air"),
        ("--gpu 2x3090 --system-ram 64G", "70B dense", "llama-3.3-70b"),
        ("--unified M4Max:64G", "70B dense", "llama-3.3-70b"),
    ],
)
def test_a_real_model_of_the_size_runs_as_the_row_says(cli, machine, name, model):
    place, tps = rows(cli("explain", *machine.split()))[name]
    real = cli("explain", zoo(model), *machine.split(), "--json").json
    assert real["fits"] and bool(real["spilled"]) == ("RAM" in place)
    assert tps == pytest.approx(real["speed"]["empty"]["generation_tps"], rel=0.3)


@pytest.mark.parametrize("size", [*DENSE, *MIXTURES])
def test_a_typical_model_has_its_parameters(size):
    assert typical_model(size).parameters == pytest.approx(size.billions * 1e9, rel=0.05)


def test_a_machine_with_no_gpu_and_one_with_no_memory(cli):
    assert {place for place, _ in rows(cli("explain")).values()} == {"CPU"}
    assert "Not even a model of 1B" in cli("explain", "--ram", "300M").out


def test_the_options_count(cli):
    line = "explain", "--gpu", "3060", "--system-ram", "32G"
    assert {place for place, _ in rows(cli(*line, "--gpu-only")).values()} == {"GPU"}
    assert "8 × 16k" in cli(*line, "--users", "8:16k").out
