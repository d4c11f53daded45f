"""Draft files against what the newest build really takes, on simulated cards."""

import json
import re
from dataclasses import replace

import pytest

from llamafit.llamacpp.probe_result import ProbeRow
from llamafit.llamacpp.settings import Settings
from llamafit.model import drafts
from llamafit.planner.decisions import solve
from llamafit.units import MIB
from tests import stored_builds, support
from tests.launch.test_confirm import as_planned, confirmed
from tests.memory.test_after_start import serve, spare_mib
from tests.support import zoo

CARD = "RTX 3090:24576:8.6"
HYBRID_DFLASH = "tiny-hybrid", "tiny-hybrid-dflash"


def planned_and_served(tmp_path, name, flags, cards=1, prompt_tokens=600):
    """The plan, the ledger of its cards after one request, and the server's log."""
    words = "flags", zoo(name), "--server", support.server("debian"), "--json", "--no-probe"
    words += ("-c", "16384", "-ub", "512", "-lv", "4", *flags)
    plan = json.loads(support.run(*words, before=support.on_cards(*[CARD] * cards)).stdout)
    ledger = tmp_path / "ledger.json"
    argv = [*support.on_cards(*[CARD] * cards, ledger=ledger), *plan["argv"]]
    with support.serving(argv, tmp_path) as served:
        assert served.started(), served.log.read_text()[-2000:]
        body = {"prompt": [50] * prompt_tokens, "n_predict": 6, "ignore_eos": True}
        assert served.call("/completion", body)["timings"]["draft_n"] > 0
    return plan, json.loads(ledger.read_text())["cards"], served.log.read_text()


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize(
    ("name", "flags", "cards"),
    [
        ("qwen3.6-27b-mtp", ["--spec-type", "draft-mtp", "-ctk", "q8_0"], 1),
        ("qwen3.5-27b", ["-md", zoo("qwen3.6-27b-mtp-file")], 1),
        ("qwen3.5-27b", ["-md", zoo("qwen3.5-27b-dflash"), "--spec-draft-n-max", "15"], 2),
        ("llama-3.1-8b", ["-md", zoo("llama-3.1-8b-eagle3"), "--cache-ram", "0"], 1),
        ("gemma-4-26b-a4b", ["-md", zoo("gemma-4-26b-a4b-assistant"), "-ts", "1,1"], 2),
    ],
    ids=["own NextN", "MTP file", "DFlash", "EAGLE", "assistant"],
)
def test_each_card_is_planned_at_its_peak(tmp_path, name, flags, cards):
    plan, ledger, _ = planned_and_served(tmp_path, name, [*flags, "--ctx-checkpoints", "0"], cards)
    for pool, card in zip(plan["pools"], ledger, strict=False):
        planned = sum(item["bytes"] for item in pool["items"] if item["kind"] != "driver")
        taken = card["peak"]["malloc"] + card["peak"]["vmm"]
        assert card["failures"] == 0 and -32 * MIB < planned - taken < 256 * MIB


@pytest.mark.usefixtures("lab")
def test_a_checkpoint_includes_the_drafts_window(tmp_path):
    name, draft = HYBRID_DFLASH
    flags = "-md", zoo(draft), "-np", "1", "--ctx-checkpoints", "1"
    plan, _, log = planned_and_served(tmp_path, name, flags, prompt_tokens=1200)
    largest_mib = max(map(float, re.findall(r"context checkpoint .*size = ([\d.]+) MiB", log)))
    (planned,) = (i["bytes"] for i in plan["pools"][-1]["items"] if i["kind"] == "checkpoints")
    assert planned / MIB == pytest.approx(2 * largest_mib, abs=0.05)  # speculation keeps one more


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3.6-27b-mtp-file", "draft-mtp"),
        ("gemma-4-26b-a4b-assistant", "draft-mtp"),
        ("qwen3.5-27b-dflash", "draft-dflash"),
        ("qwen3.5-27b-dspark", "draft-dspark"),
        ("llama-3.1-8b-eagle3", "draft-eagle3"),
        ("llama-3.2-1b", None),
    ],
)
def test_the_kind_comes_from_the_header(name, kind):
    assert drafts.kind_of(support.model(name)) == kind


def with_draft(name, draft, machine, flags=""):
    inputs = support.inputs(name, machine, f"-md {draft} -c 8192 {flags}")
    return solve(replace(inputs, draft=support.model(draft)))


@pytest.mark.parametrize("card", ["CUDA0", "CUDA1"])
def test_the_output_goes_to_the_device_that_the_user_gave_the_draft(card):
    plan = with_draft("qwen3.5-27b", "qwen3.5-27b-dflash", support.machine(24, 24), f"-devd {card}")
    used = [device.name for device, start, end in plan.placement.ranges() if start < end]
    assert plan.fits and used[-1] == card


@pytest.mark.parametrize("second_gib", [3, 3.5, 4, 5, 8])
def test_an_assistant_has_the_caches_that_it_reads_on_its_card(second_gib):
    machine = support.machine(16, second_gib)
    plan = with_draft("gemma-4-26b-a4b", "gemma-4-26b-a4b-assistant", machine)
    device, start, end = plan.placement.ranges()[-1]
    assert plan.fits and end - start >= 3  # the last windowed block, the last full one, the output
    assert {d.setting: d.value for d in plan.decisions}[Settings.devices_draft] == (device.name,)


def test_mtp_without_nextn_blocks_is_refused_before_the_weights_load(cli):
    line = "flags", zoo("tiny-hybrid"), "--gpu", "8G", "--spec-type", "draft-mtp"
    assert cli(*line).is_error(2, "the model has none", "-md")
    assert cli(*line, "-md", zoo("tiny-dense")).is_error(2, "the draft has none")
    assert cli(*line, "--force").status == 0


def test_a_draft_in_place_of_the_model(cli):
    assert cli("flags", zoo("tiny-hybrid-dflash"), "--gpu", "8G").is_error(2, "is a draft", "-md")


def test_a_build_without_gpus_is_told_of_the_drafts_smaller_cache(cli):
    line = ["explain", zoo("llama-3.1-8b"), "-md", zoo("qwen3-0.6b"), "-c", "32k", "-np", "1"]
    result = cli(*line, "--ram", "13G", "--json")
    assert result.json["fits"] and result.value("-ctkd") == result.value("-ctvd") == "q8_0"


@pytest.mark.parametrize(("flags", "read_mib"), [("none", 9808), ("draft-mtp", 10684)])
def test_a_tensor_split_is_near_a_published_reading(flags, read_mib):
    """Two RTX 5060 Ti on Windows, just after loading: sudoingX/qwen38-mtp, pull request 32."""
    machine = support.machine(16, 16, system="windows")
    line = f"-sm tensor -c 131072 -np 1 -ctk q4_0 -ctv q4_0 --spec-type {flags}"
    build = stored_builds.capabilities("debian")
    for pool in solve(support.inputs("qwen3.6-27b-mtp", machine, line, build)).device_pools:
        assert 0 < (pool.planned_bytes >> 20) - read_mib < 256


@pytest.mark.usefixtures("lab")
def test_mtp_takes_nothing_of_a_card_that_only_uploads_other_blocks(tmp_path):
    """With a probe, which lists MTP's cache and compute buffer for the last card alone."""
    flags = "--spec-type draft-mtp -c 128k -np 1 -ub 512 -ts 1,1 -ngl 99 -ncmoe 1 -lm mmap -ctxcp 0"
    reply = [("/completion", {"prompt": [50] * 40, "n_predict": 6, "ignore_eos": True})]
    plan, cards = serve(tmp_path, "qwen3.6-35b-a3b-mtp", "debian", [CARD] * 2, flags, reply)
    spare = [spare_mib(pool, card) for pool, card in zip(plan["pools"], cards, strict=False)]
    assert min(spare) >= 0 and max(spare) <= 200


def test_the_probes_table_replaces_the_drafts_formulas():
    def measure(plan):
        row = ProbeRow(model_bytes=762 * MIB, context_bytes=256 * MIB, compute_bytes=2000 * MIB)
        return as_planned(plan)._replace(draft_rows={"CUDA0": row})

    inputs = support.inputs("llama-3.1-8b", support.machine(24), "-md draft -c 8k -ub 512")
    inputs = replace(inputs, draft=support.model("llama-3.2-1b"), draft_path="draft")
    assert 0 < confirmed(inputs, measure).usage["CUDA0", "draft"] / MIB - (762 + 256 + 2000) < 100
