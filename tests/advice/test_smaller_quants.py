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
from tests.lab.hollow.blocks import Dims, Experts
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
    match = re.search(r"^  ((?:Download|Use your) .*)\n(?:    llamafit (.*))?", text, re.M)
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
        ("gpt-oss-120b", ("--unified", "M2:16G"), "Another model runs well here"),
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
        "qwen3-32b --gpu 3090 -c 200k",
    ],
)
def test_a_model_that_needs_no_other_gets_no_advice(cli, line):
    model, *flags = line.split()
    plan = cli("explain", zoo(model), *flags, "--json").json
    assert plan["smaller_quant"] is plan["smaller_model"] is None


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
    (offer,) = cli(*line, "-ngl", "20", "--json").json["offers"]
    assert "-ngl" not in offer["argv"] and cli(*offer["argv"][1:]).json["speed"] == offer["speed"]
    assert offer["why"].removesuffix(".") in cli(*line, "-ngl", "20").out
    assert "choose the layers" not in cli(*line, "-ngl", "99").out


def test_a_repository_whose_best_quant_is_slow_says_so(cli, repository):
    line = "explain", "hf.co/lab/32b", "--system-ram", "64G", "--gpu"
    assert "would be slow. Another model runs well here" in cli(*line, "4060").out
    assert "slow" not in cli(*line, "3090").out


def test_the_json_has_what_the_screen_says(cli, tmp_path):
    paths = {tag: write_quant(tmp_path / "m", tag) for tag in TYPES}
    line = "explain", paths["Q6_K"], *ON_16_GB
    quant = cli(*line, "--json").json["smaller_quant"]
    assert quant["quant"] == "Q3_K_S" and quant["why"].removesuffix(".") in cli(*line).out
    assert cli(*quant["argv"][1:]).json["speed"] == quant["speed"]
    line = "explain", zoo("llama-3.3-70b"), "--gpu", "3060"
    assert cli(*line, "--json").json["smaller_model"] in cli(*line).out


@pytest.fixture
def mixture(hub, tmp_path):
    """A mixture of experts of 30B, of which only the 1-bit and 2-bit quants fit on 12 GB."""
    hub.repos["lab/moe"] = {}
    for tag, kind in (("IQ1_S", Type.IQ1_S), ("IQ2_XXS", Type.IQ2_XXS), ("Q4_K_M", Type.Q4_K)):
        dims, experts = Dims(48, 2048, 6144, 32, 4, 128, 40960), Experts(128, 8, 768)
        model = archs.qwen3("Qwen3 30B A3B", Vocab("gpt2", 2048, 1700), dims, experts)
        model.stored_as("Q4_K_M", {"*_exps.weight": kind})
        hub.repos["lab/moe"][f"m-{tag}.gguf"] = str(model.write(tmp_path / f"m-{tag}.gguf")[0])


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("--system-ram 64G", "Q4_K_M"),
        ("--system-ram 64G --gpu-only", "IQ2_XXS"),
        ("--system-ram 4G", "IQ2_XXS"),
    ],
)
def test_the_star_and_the_advice_name_the_same_quant(cli, mixture, flags, best):
    machine = "--gpu", "3060", *flags.split(), "--json"
    listed = cli("explain", "hf.co/lab/moe", *machine)
    assert [quant["quant"] for quant in listed.json["quants"] if quant["best"]] == [best]
    assert ("worse answers" in " ".join(listed.warnings)) == (best != "Q4_K_M")
    advised = cli("explain", "-hf", "lab/moe:Q4_K_M", *machine).json["smaller_quant"]
    assert (advised["quant"] if advised else "Q4_K_M") == best


@pytest.mark.parametrize("option", ["--gpu-only", "--users 4:32k"])
def test_a_smaller_model_is_one_that_runs_with_the_users_options(cli, option):
    machine = "--gpu", "3060", "--system-ram", "32G", *option.split()
    sentence = cli("explain", zoo("gpt-oss-120b"), *machine, "--json").json["smaller_model"]
    table = cli("explain", *machine).out
    sizes = re.findall(r"up to (\d+B)", sentence)
    assert sizes and all(re.search(rf"^  {size}\b(?!.*slow)", table, re.M) for size in sizes)


def test_no_quant_is_named_that_the_repository_lacks(cli, repository):
    line = "explain", "-hf", "lab/32b:Q6_K", "--gpu", "3060", "--system-ram", "64G", "--json"
    assert cli(*line).json["smaller_quant"]["quant"] in TYPES


def test_weights_that_the_user_keeps_in_ram_do_not_count_as_on_the_gpu(cli, repository):
    flags = "--gpu", "8G", "--system-ram", "16G", "--cpu-moe"
    assert "fits on the GPU" not in cli("explain", zoo("qwen3-30b-a3b"), *flags).out
    line = "explain", "-hf", "lab/32b", "--gpu", "3090", "--system-ram", "64G", "-ngl", "10"
    quants = cli(*line, "--json").json["quants"]
    assert [quant["quant"] for quant in quants if quant["best"]] == ["Q4_K_M"]


def test_the_model_is_not_blamed_for_the_users_device(cli):
    flags = "--gpu", "3090", "--system-ram", "64G", "--device", "none", "--json"
    assert cli("explain", zoo("llama-3.1-8b"), *flags).json["smaller_model"] is None


def test_a_refused_download_is_refused_with_the_usual_margin(cli, repository, stored_server):
    result = cli("serve", "-hf", "lab/32b:Q6_K", "--ram", "3G", "--server", stored_server())
    assert result.status == 3 and "margin" not in result.err
