"""When llamafit turns MTP on by itself, and when it only offers it."""

import shlex
from dataclasses import replace

import pytest

from llamafit.launch import confirm
from llamafit.llamacpp import probe
from llamafit.llamacpp.help_text import dated_capabilities
from llamafit.planner.choices import mtp_token_counts
from tests import stored_builds, support
from tests.support import zoo

DENSE, MOE = "qwen3.6-27b-mtp", "qwen3.6-35b-a3b-mtp"


@pytest.fixture
def explain(cli, stored_server):
    def run(name, flags, build="later"):
        return cli("explain", zoo(name), *shlex.split(flags), "--server", stored_server(build))

    return run


def is_chosen(result):
    return any(decision["value"] == "draft-mtp" for decision in result.json["decisions"])


def mtp_offers(result):
    return [o for o in result.json["offers"] if any("draft-mtp" in word for word in o["argv"])]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (DENSE, "--gpu 3090"),
        (DENSE, "--gpu 'rocm:7900 XTX' -np 1"),
        (DENSE, "--gpu 2xvulkan:7700XT --users 1"),
        (DENSE, "--unified 'M5 Max:64G'"),
        (DENSE, f"--gpu 5090 --mmproj {zoo('gemma-3-12b-mmproj')}"),
        ("glm-4.5-air", "--gpu 'RTX PRO 6000 Blackwell'"),
    ],
)
def test_it_is_chosen_where_published_runs_agree(explain, name, flags):
    result = explain(name, f"{flags} --json")
    assert is_chosen(result) and not mtp_offers(result) and "p-min" not in result.out


@pytest.mark.parametrize(
    ("name", "flags", "is_offered"),
    [
        (DENSE, "--gpu 5090 -np 4", True),
        (DENSE, "--gpu 5090 --spec-type ngram-mod", True),
        (DENSE, "--gpu 'sycl:Arc Pro B60'", True),
        (MOE, "--gpu 3060 --system-ram 64G -c 64k", True),
        (DENSE, "--gpu 5090 --spec-type none", False),
        (DENSE, "--gpu 5090 --spec-draft-n-max 0", False),
        (DENSE, "--gpu 5090 --users 2", False),
        (DENSE, "--gpu 5090 --embeddings", False),
        (DENSE, "--gpu 5090 --turn 16k:8", False),
        (DENSE, "--unified 'M4 Max:64G'", False),
        (MOE, "--unified 'M4 Max:64G'", False),
        ("qwen3.5-27b", "--gpu 5090", False),
    ],
)
def test_elsewhere_it_is_offered_if_it_may_gain(explain, name, flags, is_offered):
    result = explain(name, f"{flags} --json")
    assert not is_chosen(result) and bool(mtp_offers(result)) == is_offered


def test_a_build_that_would_lose_logprobs_only_gets_the_offer(explain):
    result = explain(DENSE, "--gpu 3090 --json", "debian")
    (offer,) = mtp_offers(result)
    assert not is_chosen(result) and "if you need no logprobs" in offer["why"]


def test_a_build_that_would_die_at_an_image_gets_no_offer(explain):
    flags = "--gpu 5090 -c 16k --json"
    assert mtp_offers(explain(DENSE, flags, "cpu-9222"))
    with_images = f"{flags} --mmproj {zoo('gemma-3-12b-mmproj')}"
    assert not mtp_offers(explain(DENSE, with_images, "cpu-9222"))


@pytest.mark.parametrize(
    ("number", "more", "keeps"),
    [
        (11775, {}, False),
        (11776, {}, True),
        (7, {}, False),
        (7, {"--moe-cache-cpu-share": 1}, True),
    ],
)
def test_logprobs_are_kept_from_the_build_of_pull_request_27196(number, more, keeps):
    flags = {**stored_builds.capabilities("debian").arities, **more}
    assert dated_capabilities(flags, number)["drafts_keep_logprobs"] is keeps


def test_not_for_a_small_model_or_an_untested_architecture():
    inputs = support.inputs(DENSE, support.machine(24), build=stored_builds.capabilities("later"))
    small = replace(inputs.model, tensors=inputs.model.tensors[-30:])
    untested = replace(inputs.model, architecture="step35")
    assert mtp_token_counts(inputs) and small.parameters < 3e9
    assert not any(mtp_token_counts(replace(inputs, model=model)) for model in (small, untested))


def test_the_plan_is_that_of_the_flag_and_none_declines_it(explain):
    chosen, given, declined = (
        explain(DENSE, f"--gpu 3090 -c 32k {flag} --json").json
        for flag in ("", "--spec-type draft-mtp", "--spec-type none")
    )
    assert chosen["pools"] == given["pools"] and chosen["argv"].count("--spec-type") == 1
    # Published for this card: 1.54 to 1.82 times.
    assert 1.5 < chosen["speed"]["generation_tps"] / declined["speed"]["generation_tps"] < 1.85


def test_the_screen_says_that_it_is_on_and_how_to_decline(explain):
    shown = " ".join(explain(DENSE, "--gpu 3090").out.split())
    assert "MTP is on" in shown and "--spec-type none turns it off" in shown
    assert "With --spec-type none:" in explain(DENSE, "--gpu 3090 --details").out


def test_the_users_draft_length_stays(explain):
    result = explain(DENSE, "--gpu 5090 --spec-draft-n-max 5 --json")
    assert is_chosen(result) and result.json["argv"].count("--spec-draft-n-max") == 1


def test_a_model_that_fits_only_without_it_is_not_refused(explain):
    result = explain(DENSE, "--gpu 3090 --vram 16900M --gpu-only -c 16k -ctk f16 --json")
    assert result.json["fits"] and not is_chosen(result)


def test_a_server_that_refuses_it_starts_without(cli, stored_server, monkeypatch):
    def refuse_mtp(job, inputs, limits):
        plan = confirm.estimate_plan(inputs, limits)
        if plan.chooses_mtp:
            raise probe.RefusedError("no MTP here")
        return plan

    monkeypatch.setattr(confirm, "probe_until_settled", refuse_mtp)
    server = stored_server("later", ["CUDA0: NVIDIA GeForce RTX 3090 (24576 MiB, 24000 MiB free)"])
    result = cli("flags", zoo(DENSE), "--server", server, "--json")
    assert result.status == 0 and not is_chosen(result)


def test_a_router_chooses_it_only_where_the_models_leave_room(cli, tmp_path):
    for name in (DENSE, "llama-3.1-8b"):
        support.link(tmp_path / "models" / f"{name}.gguf", zoo(name))

    def config(vram):
        words = "--models-dir", tmp_path / "models", "--models-max", "2", "--gpu", vram
        result = cli("explain", *words, "--json")
        return {model["name"]: model for model in result.json["models"]}

    roomy, tight = config("48G"), config("23.5G")
    assert "draft-mtp" in roomy[DENSE]["argv"] and "draft-mtp" not in tight[DENSE]["argv"]
    assert not tight[DENSE]["spilled"]
