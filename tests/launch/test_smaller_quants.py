"""What to download instead of a model that is slow or does not fit."""

import re
import shlex
import subprocess

import pytest
from gguf import GGMLQuantizationType as Type

from llamafit.model.quants import USUAL_QUANTS, requantized
from llamafit.units import MIB
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims
from tests.lab.hollow.vocab import Vocab
from tests.support import zoo

ON_16_GB = ("--gpu", "5080", "--system-ram", "64G")
TYPES = {"Q2_K": Type.Q2_K, "Q3_K_S": Type.Q3_K, "Q4_K_M": None, "Q6_K": Type.Q6_K}


def write_quant(folder, tag, name="Large-32B", blocks=64):
    dims = Dims(blocks, 5120, 25600, 64, 8, 128, 40960)
    model = archs.qwen3(name, Vocab("gpt2", 2048, 1700, "qwen2"), dims)
    if TYPES[tag]:
        model.stored_as(
            "Q4_K_M", {"blk.*.ffn_[dgu]*": TYPES[tag], "blk.*.attn_?.weight": TYPES[tag]}
        )
    folder.mkdir(exist_ok=True)
    return str(model.write(folder / f"{name}-{tag}.gguf")[0])


def advice(result):
    """The sentence about the quant, and the command after it."""
    text = result.out + result.err
    match = re.search(r"^  (.*largest quant.*)\n(?:    llamafit (.*))?", text, re.M)
    return (match[1], shlex.split(match[2] or "")) if match else ("", [])


def test_the_largest_file_beside_it_that_fits_on_the_gpu(cli, tmp_path):
    paths = {tag: write_quant(tmp_path / "m", tag) for tag in TYPES}
    sentence, command = advice(cli("explain", paths["Q6_K"], *ON_16_GB))
    assert sentence.startswith("Use your Q3_K_S") and paths["Q3_K_S"] in command
    opening = cli(*command).out.splitlines()[:2]
    assert opening[0].partition(": ")[2] in sentence and "fully offloaded" in opening[1]


def test_another_model_or_a_broken_file_beside_it_is_no_quant_of_it(cli, tmp_path):
    path = write_quant(tmp_path / "m", "Q4_K_M")
    write_quant(tmp_path / "m", "Q3_K_S", blocks=48)
    write_quant(tmp_path / "m", "Q2_K", name="Other-32B")
    (tmp_path / "m/Large-32B-IQ1_S.gguf").write_text("<html>")
    sentence, command = advice(cli("explain", path, *ON_16_GB))
    assert re.match(r"Download \w+ \(about ", sentence) and not command


@pytest.fixture
def repository(hub, tmp_path):
    hub.repos["lab/32b"] = {f"m-{tag}.gguf": write_quant(tmp_path / "m", tag) for tag in TYPES}
    return hub


def test_the_largest_file_in_its_repository_that_fits(cli, repository):
    sentence, command = advice(cli("explain", "-hf", "lab/32b:Q6_K", *ON_16_GB))
    assert sentence.startswith("Download Q3_K_S (1") and "lab/32b:Q3_K_S" in command
    read = {path.rpartition("/")[2] for _, _, path, _ in repository.requests if ".gguf" in path}
    assert read == {"m-Q6_K.gguf", "m-Q3_K_S.gguf"}
    assert "fully offloaded" in cli(*command).out


def test_a_refusal_names_a_quant_that_fits_with_ram(cli, repository, stored_server):
    server = stored_server(devices=["CUDA0: NVIDIA GeForce RTX 4060 (7800 MiB, 7700 MiB free)"])
    result = cli("serve", "-hf", "lab/32b:Q6_K", "--ram", "10G", "--server", server, "--dry-run")
    sentence, command = advice(result)
    assert result.status == 3 and "on the GPU" not in sentence
    assert cli(*command).status == 0


@pytest.mark.parametrize(
    ("model", "machine", "said"),
    [
        ("qwen3.5-27b", ON_16_GB, "Download Q4_K_S (about"),  # it just misses the card
        ("qwen3-32b", ("--gpu", "3060"), "So small a quant gives worse answers"),
        ("llama-3.3-70b", ("--gpu", "3060"), "a dense one of up to 14B"),
        ("gpt-oss-120b", ("--unified", "M2:16G"), "A smaller model runs well here"),
    ],
)
def test_with_no_other_file_it_goes_by_the_size(cli, model, machine, said):
    assert said in cli("explain", zoo(model), *machine).out


@pytest.mark.parametrize(
    "line",
    [
        "llama-3.1-8b --gpu 3060",
        "qwen3-30b-a3b --gpu 3060",  # fast as it is, and only 2 bits would fit
        "gpt-oss-20b --gpu 3060",
        "qwen3-32b --gpu 3090 -ngl 20",  # the user's flags are the cause
        "qwen3-32b --gpu 3090 -c 100k",
    ],
)
def test_a_model_that_needs_no_other_gets_no_advice(cli, line):
    model, *flags = line.split()
    shown = cli("explain", zoo(model), *flags).out
    assert "largest quant" not in shown and "smaller model" not in shown


@pytest.mark.parametrize("name", ["qwen3-32b", "qwen3-30b-a3b", "gemma-3-12b", "glm-4.5-air"])
def test_the_estimated_sizes_against_llama_quantize(lab, name):
    program = support.LAB / "cpu-9222/bin/llama-quantize"
    for kind in USUAL_QUANTS[4:]:
        argv = [program, "--dry-run", "--allow-requantize", zoo(name), kind.name]
        log = subprocess.check_output(argv, stderr=subprocess.STDOUT, text=True, errors="replace")
        real_bytes = float(re.search(r"quant size\s*=\s*([\d.]+) MiB", log)[1]) * MIB
        assert 0.95 < requantized(support.model(name), kind).size_bytes / real_bytes < 1.12, kind


def test_the_users_own_layers_are_named_where_they_are_the_cause(cli):
    line = "explain", zoo("qwen3-32b"), "--gpu", "3090"
    shown = cli(*line, "-ngl", "20").out
    said = re.search(
        r"choose the layers, for (.*) and (\S+) when it is full:\n +llamafit (.*)", shown
    )
    first, second = cli(*shlex.split(said[3])).out.splitlines()[:2]
    assert "-ngl" not in said[3] and said[1] in first and f"replies run at {said[2]} " in second
    assert "choose the layers" not in cli(*line, "-ngl", "99").out


def test_a_repository_whose_best_quant_is_slow_says_so(cli, repository):
    line = "explain", "hf.co/lab/32b", "--system-ram", "64G", "--gpu"
    assert "would be slow. A smaller model runs well here" in cli(*line, "4060").out
    assert "slow" not in cli(*line, "3090").out
