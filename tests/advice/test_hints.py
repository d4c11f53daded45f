"""Guesses, full cards and other servers: none may block a launch without being named."""

import json
import re

import pytest

from tests import support
from tests.support import LLAMAFIT, zoo

FULL, FREE = "A:8000:8.9:used=7990", "B:12000:8.6:late=256"
GENERIC = "Vulkan0: Intel(R) Graphics (24480 MiB, 24000 MiB free)"


def table_of(*names):
    """Shell code for a probe whose table has these devices."""
    rows = [f"|   - {name} (GPU) | 9000 = 9000 + (9 = 3 + 3 + 3) + 0 |" for name in names]
    rows += ["|   - Host | 3 = 1 + 0 + 2 |", "done"]
    return "printf '%s\\n' " + " ".join(f"'{row}'" for row in rows) + "; exit"


def test_a_refusal_that_rests_on_a_guess_says_so(cli, stored_server):
    line = "flags", zoo("qwen3-32b"), "-c", "8k", "--ram", "12G", "--no-probe", "--json"
    line += "--server", stored_server(devices=[GENERIC])
    assert "a guess" in (refusal := cli(*line).json["refusal"]) and "--discrete Vulkan0" in refusal
    assert cli(*line, "--discrete", "Vulkan0").json["fits"]
    assert "guess" not in cli(*line, "-c", "4000k", "-ctk", "f16").json["refusal"]
    assert "a guess" in cli("devices", *line[-2:]).out


@pytest.mark.parametrize(
    "second", ["Unheard Of", "AMD Radeon RX 6600"], ids=["a guess", "a table that is wrong"]
)
def test_a_device_that_the_server_leaves_out_is_planned_without(cli, script, second):
    listed = [
        "Vulkan0: AMD Radeon RX 7600 (4000 MiB, 4000 MiB free)",
        f"Vulkan1: {second} (4000 MiB, 4000 MiB free)",
    ]
    server = script(devices=listed, probe=table_of("Vulkan0"))
    line = "flags", zoo("llama-3.1-8b"), "-c", "4k", "--server", server, "--json"
    assert cli(*line).value("--device") == "Vulkan0"
    assert cli(*line, "--discrete", "Vulkan1", "--no-probe").value("--device") == "Vulkan0,Vulkan1"


def test_a_card_that_was_guessed_to_be_an_igpu_is_used_again(cli, script):
    listed = [GENERIC, "Vulkan1: AMD Radeon RX 7600 (8176 MiB, 8000 MiB free)"]
    server = script(devices=listed, probe=table_of("Vulkan0", "Vulkan1"))
    line = "flags", zoo("qwen3-32b"), "-c", "4k", "--server", server, "--json"
    assert [pool["name"] for pool in cli(*line, "--no-probe").json["pools"]] == ["Vulkan1", "host"]
    assert "Vulkan0" in [pool["name"] for pool in cli(*line).json["pools"]]


@pytest.mark.parametrize(
    ("build", "flags"), [("cuda-7880", []), ("debian", ["-sm", "none", "-mg", "1"])]
)
def test_a_full_card_blocks_nothing_else(lab, tmp_path, build, flags):
    ledger, server = tmp_path / "ledger.json", ["--server", support.server(build)]
    shown = support.run(
        "devices", "--json", *server, before=support.on_cards(FULL, FREE, ledger=ledger)
    )
    found = [
        (d["name"], d["description"], d["available"] >> 20)
        for d in json.loads(shown.stdout)["devices"]
    ]
    assert found == [("CUDA0", "A", 0), ("CUDA1", "B", 11700)]
    argv = [*support.joining(ledger), *LLAMAFIT, "serve", zoo("tiny-dense"), "-c", "1k", *server]
    with support.serving([*argv, *flags], tmp_path) as served:
        assert served.answers()
        assert "probe" not in served.log.read_text().partition("load")[0].lower()
    assert [card["failures"] for card in json.loads(ledger.read_text())["cards"]] == [0, 0]


def test_a_full_card_is_found_without_nvml(lab, tmp_path):
    no_driver = "NVMLError = OSError\ndef __getattr__(name): return lambda *_: open('')"
    (tmp_path / "pynvml.py").write_text(no_driver)
    before = ["env", f"PYTHONPATH={tmp_path}", *support.on_cards(FREE, FULL)]
    shown = support.run("devices", "--json", "--server", support.server("cuda-7880"), before=before)
    assert [device["available"] >> 20 for device in json.loads(shown.stdout)["devices"]] == [
        11700,
        0,
    ]


def test_another_server_is_named_left_undisturbed_and_ignored_with_alone(lab, tmp_path):
    ledger, server = tmp_path / "ledger.json", ["--server", support.server("debian")]
    support.run("--version", before=support.on_cards("A:2900:8.9", ledger=ledger))
    before, line = support.joining(ledger), [zoo("llama-3.2-1b"), "--gpu-only", *server]
    first = [
        *before,
        *LLAMAFIT,
        "serve",
        *line,
        "-c",
        "32k",
        "-ctk",
        "f16",
        "-np",
        "1",
        "-ub",
        "512",
    ]
    with support.serving(first, tmp_path) as served:
        assert served.started()
        peak = json.loads(ledger.read_text())["cards"][0]["peak"]["context"]
        line += ["-c", "8k", "--json"]
        refused = json.loads(support.run("explain", *line, before=before).stdout)
        assert re.search(rf"PID {served.process.pid} \(.*in the way.*Stop it", refused["refusal"])
        assert json.loads(support.run("explain", *line, "--alone", before=before).stdout)["fits"]
        assert json.loads(ledger.read_text())["cards"][0]["peak"]["context"] == peak
