"""With -v or -lv 4, a recent server opens every card that it can see."""

import json

import pytest

from tests import support

TINY = support.zoo("tiny-dense")
FULL, FREE = "RTX 3060:12288:8.6:used=11900", "RTX 4090:24564:8.9"


def peak_on_full_card(ledger):
    return json.loads(ledger.read_text())["cards"][0]["peak"]["total"]


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(["-v"], {}), (["-lv", "4", "-dev", "CUDA1"], {}), (["-v"], {"LLAMA_ARG_DEVICE": "CUDA1"})],
)
def test_a_full_card_is_hidden(debian, tmp_path, monkeypatch, flags, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ours = [*support.LLAMAFIT, "serve", "--server", debian, "-m", TINY, "-c", "512", *flags]
    ledger = tmp_path / "ledger.json"
    with support.serving([*support.on_cards(FULL, FREE, ledger=ledger), *ours], tmp_path) as served:
        assert served.answers()
        support.wait_for(lambda: "CUDA0 model buffer" in served.log.read_text(errors="replace"))
    assert peak_on_full_card(ledger) == 0


def test_the_server_alone_opens_it(debian, tmp_path):
    for level, context_mib in (("3", 0), ("4", 300)):
        ledger = tmp_path / f"{level}.json"
        stock = [debian, "-m", TINY, "-dev", "CUDA1", "--fit", "off", "-lv", level]
        with support.serving([*support.on_cards(FULL, FREE, ledger=ledger), *stock], tmp_path) as s:
            assert s.started()
        assert peak_on_full_card(ledger) == context_mib << 20


def test_a_dry_run_names_the_variable(debian):
    def plan(*more):
        words = "serve", TINY, "--server", debian, "--dry-run", "--json", *more
        return json.loads(support.run(*words, before=support.on_cards(FULL, FREE)).stdout)

    assert plan("-v")["set"] == {"CUDA_VISIBLE_DEVICES": "1"} and plan("-lv", "3")["set"] == {}


def test_the_arguments_of_flags_need_no_variable(debian, tmp_path):
    cards = support.on_cards(FULL, FREE)
    printed = support.run("flags", TINY, "-c", "512", "-v", "--server", debian, before=cards)
    assert "no room on CUDA0" in " ".join(printed.stderr.split())
    with support.serving([*cards, debian, *printed.stdout.splitlines()], tmp_path) as served:
        assert served.answers()
        support.wait_for(lambda: "CUDA1 model buffer" in served.log.read_text(errors="replace"))


def test_a_router_counts_what_its_children_take_of_unused_cards(debian, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    preset, ledger = tmp_path / "models.ini", tmp_path / "ledger.json"
    preset.write_text(
        f"[*]\nc = 512\n[a]\nmodel = {TINY}\ndevice = CUDA1\n[b]\nmodel = {TINY}\ndevice = CUDA2\n"
    )
    line = ["serve", "--models-preset", preset, "-v", "--server", debian, "--json"]
    start = [*support.on_cards(FULL, FREE, FREE, ledger=ledger), *support.LLAMAFIT, *line]
    with support.serving(start, tmp_path) as served:
        assert served.started()
        for name in "ab":
            assert served.call("/completion", {"model": name, "prompt": "Hi", "n_predict": 1})
        plan = json.JSONDecoder().raw_decode(served.log.read_text(errors="replace"))[0]
    _, *cards = json.loads(ledger.read_text())["cards"]
    assert peak_on_full_card(ledger) == 0
    for card, pool in zip(cards, plan["pools"][1:3], strict=True):
        assert card["peak"]["context"] >= 600 << 20
        assert card["min_free"] >= pool["available"] - pool["planned"]
