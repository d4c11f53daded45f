"""What the score is for: the plans that someone who tunes by hand would accept."""

import re
import shlex
import tomllib
from argparse import Namespace

import pytest

from llamafit.planner import score
from llamafit.units import MIB
from tests import support
from tests.lab import plans
from tests.support import ROOT, zoo

CASES, SPEED_CASES = (
    tomllib.loads((ROOT / "tests/lab" / name).read_text("utf-8"))
    for name in ("plans.toml", "plans-speed.toml")
)


@pytest.fixture
def plan(cli, stored_server):
    def run(name, flags):
        server = stored_server()
        return cli("explain", zoo(name), *shlex.split(flags), "--server", server, "--json")

    return run


@pytest.mark.parametrize("name", CASES | SPEED_CASES)
def test_the_labs_plans(cli, stored_server, monkeypatch, name):
    build = "later" if name in SPEED_CASES else "debian"  # which gets MTP only as an offer

    def explain(line, case, args, vram=0):
        words = shlex.split(line.format(zoo=support.ZOO.as_posix(), vram=vram))
        return cli("explain", *words, "--server", stored_server(build), "--json").json

    monkeypatch.setattr(plans, "explain", explain)  # in this process, which is faster
    assert plans.faults(plans.Case(**(CASES | SPEED_CASES)[name]), Namespace()) == []


@pytest.mark.parametrize("card", ["4060", "3060", "4080"])
def test_a_mixture_of_experts_gets_32k_on_any_card(plan, card):
    result = plan("gpt-oss-20b", f"--gpu {card} --system-ram 32G")
    assert result.json["context"] >= 32768 and result.value("-ctk") == "f16"


def test_a_pipeline_is_not_given_up_for_a_little_context(plan):
    automatic, short = (plan("llama-3.3-70b", f"--gpu 2x4090 {c}").json for c in ("", "-c 8k"))
    assert "-ot" not in automatic["argv"] and automatic["context"] >= 12288
    assert automatic["speed"]["prompt_tps"] > 0.85 * short["speed"]["prompt_tps"]


@pytest.mark.parametrize("vram_mib", range(7000, 9100, 500))
def test_a_projector_leaves_a_small_card_before_the_weights_do(plan, vram_mib):
    flags = f"--gpu 4060:16G --vram {vram_mib}M --mmproj {zoo('gemma-3-12b-mmproj')}"
    result = plan("gemma-3-12b", flags).json
    assert "--no-mmproj-offload" in result["argv"] and result["context"] <= 16384


@pytest.mark.parametrize("limit", ["--cache-ram -1", "--cache-ram 900000", "-ctxcp 100000"])
def test_a_limit_that_cannot_fit_is_a_ceiling(plan, limit):
    flags = "--gpu 4090 --system-ram 32G -c 64k"
    usual, result = plan("qwen3.5-27b", flags), plan("qwen3.5-27b", f"{flags} {limit}")
    assert result.status == 0 and " ".join(result.json["argv"]).count(limit) == 1
    assert any("RAM" in warning for warning in result.json["warnings"])
    for flag in ("-ctk", "-np", "-ngl"):
        assert result.value(flag) == usual.value(flag)


def test_a_larger_micro_batch_leaves_room_for_the_prompt_cache(plan):
    for ram_gib in range(23, 28):
        result = plan("qwen3-30b-a3b", f"--system-ram {ram_gib}G -c 32k")
        usual = plan("qwen3-30b-a3b", f"--system-ram {ram_gib}G -c 32k -ub 512")
        # llama.cpp logs 96 KiB for each token, and the turn has 12,800.
        wanted_mib = min(int(usual.value("--cache-ram")), 12800 * 96 * 1024 // MIB)
        assert int(result.value("--cache-ram")) >= 0.9 * wanted_mib


def test_the_worked_example_in_the_docs(cli):
    text = (ROOT / "docs/planning.md").read_text("utf-8")
    model, flags = re.search(r"llamafit explain (\S+)\.gguf (.+ --debug)", text).groups()
    result = cli("explain", zoo(model), *flags.split())
    rows = re.findall(
        r"^\| ([\d,]+) tokens.*? \| ([\d.]+) s \|.* \| \**([\d.]+)\** \|$", text, re.M
    )
    assert len(rows) >= 3
    for context, seconds, total in rows:
        assert re.search(rf"score {total} = \({seconds} s .* {context} tokens", result.err)
    reason = re.search(r"^    (With -c .*)$", text, re.M)[1]
    assert reason in " ".join(result.out.split())


def test_the_docs_have_the_penalties():
    table = (
        (ROOT / "docs/planning.md")
        .read_text("utf-8")
        .partition("## The penalties")[2]
        .split("\n\n")[2]
    )
    documented = {float(penalty) for penalty in re.findall(r"× ([\d.]*\d)", table)}
    documented |= {1 / float(gain) for gain in re.findall(r"÷ ([\d.]*\d)", table)}
    penalties = {value for value in vars(score).values() if isinstance(value, float)}
    assert documented == penalties
