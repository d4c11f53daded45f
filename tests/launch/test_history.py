"""What a start takes from the earlier ones: what changed, and how much more room to leave."""

import json
import os
import time
from types import SimpleNamespace

import pytest

from llamafit import storage
from llamafit.hardware import detect, exit_cause
from llamafit.hardware.ram import Ram
from llamafit.launch import learning, port
from llamafit.launch.record import launches
from llamafit.llamacpp.help_text import build_name
from llamafit.llamacpp.log_file import read_logged_end
from llamafit.units import GIB, MIB
from tests import support
from tests.support import LLAMAFIT, zoo

MODEL = zoo("llama-3.1-8b")
# As builds 11669 and 7880 print them.
CUDA_ERROR = "0.00.827.632 E CUDA error: out of memory\n0.00.827.894 E   cudaGetLastError()\n"
NO_BUFFER = "E ggml_backend_buft_alloc_buffer_n_default: failed to allocate {} buffer of size 107\n"
STOPPED = "0.01.586.269 I srv    operator(): operator(): cleaning up before exit...\n"
NOT_LOADED = "0.01.023.938 E srv  llama_server: exiting due to model loading error\n"
LOADED = "0.01.080.450 I srv  llama_server: model loaded\n"


def card(free_mib=11790):
    return [f"CUDA0: NVIDIA GeForce RTX 3060 (11909 MiB, {free_mib} MiB free)"]


@pytest.fixture
def start(cli, stored_server, monkeypatch, tmp_path):
    """Runs `serve` as far as the exec, and ends that server at once with `log` in its log."""
    monkeypatch.setattr("llamafit.llamacpp.process.become", lambda *_: None)
    monkeypatch.setattr(port, "require_free", lambda *_: None)
    monkeypatch.setattr(exit_cause, "_read_oom_kills", lambda path: 0)

    def run(*words, devices=None, build="debian", log=""):
        server = stored_server(build, card() if devices is None else devices)
        line = [*(words or [MODEL]), "--log-file", tmp_path / "log"]
        result = cli("serve", *line, "--server", server, "--no-probe", "--json")
        (tmp_path / "log").write_text(log)
        for path in storage.folder("state").glob(f"launch-{os.getpid()}-*"):
            ended = json.loads(path.read_bytes()) | {"pid": 0}
            storage.write_json(path.with_name(f"launch-0-{time.time_ns()}.json"), ended)
            path.unlink()
        return result

    return run


def said(result):
    return " ".join(result.json["warnings"])


def test_a_new_build_is_no_warning(start, cli):
    assert start(MODEL, "-c", "8k", "-np", "1", build="cpu-9222").json["changes"] == []
    again = start(MODEL, "-c", "8k", "-np", "1")
    assert (again.json["changes"], said(again)) == (["the build was cpu-9222"], "")
    assert "Since the start before: the build was cpu-9222." in cli("status").out
    assert start(zoo("llama-3.2-1b")).json["changes"] == []


def test_a_build_is_named_by_its_number_or_else_its_commit():
    assert build_name("version: 0.7.0 (build 11669, commit Debian)") == "11669"
    assert build_name("version: 1 (3c585b3)") == "3c585b3"


def test_a_shorter_context_is_put_down_to_memory_only_if_that_is_so(start):
    context = start().json["conversation_context"]
    assert "Other programs hold" not in said(start(MODEL, "-c", "4k", devices=card(8718)))
    start()
    warning = said(start(devices=card(8718)))
    assert "3.0 GiB more of the RTX 3060" in warning and f"context was {context:,}" in warning


def test_a_gpu_that_is_gone_is_named_at_each_restart_in_place_of_a_smaller_quant(start):
    start(zoo("qwen3-32b"))
    for _ in "12":
        result = start(zoo("qwen3-32b"), devices=[])
        assert "had the RTX 3060, which llama-server no longer lists" in said(result)
        assert result.json["smaller_quant"] is result.json["smaller_model"] is None
    assert "had the RTX 3060" in said(start(MODEL, devices=[]))  # its first start
    other_card = ["CUDA0: NVIDIA GeForce RTX 3090 (24000 MiB, 23000 MiB free)"]
    assert "no longer lists" not in said(start(zoo("qwen3-32b"), devices=other_card))


def test_a_loop_does_not_push_other_models_out_of_the_history(start):
    start(zoo("tiny-swa"))
    for _ in range(8):
        start(zoo("tiny-dense"))
    titles = [launch.setup.title[:8] for launch in launches()]
    assert titles == ["Tiny SWA", *["Tiny Den"] * 6]


def test_each_failure_leaves_more_room_until_it_is_forgotten(start, cli):
    plans = [start(log=CUDA_ERROR) for _ in "123"]
    margins = [plan.json["pools"][0]["margin"] for plan in plans]
    planned = [plan.json["pools"][0]["planned"] for plan in plans]
    assert margins[0] + 512 * MIB <= margins[1] < margins[2] and planned[2] < planned[0]
    assert "ran out of memory" in said(plans[1]) and "tune --forget" in said(plans[1])
    assert start(zoo("llama-3.2-1b")).json["pools"][0]["margin"] == margins[0]
    start(log=CUDA_ERROR)
    assert cli("tune", "--forget").status == 0
    assert start().json["pools"][0]["margin"] == margins[0]


def test_a_failure_counts_once(start, cli):
    start(log=CUDA_ERROR)
    cli("status")
    margins = [start(log=STOPPED).json["pools"][0]["margin"] for _ in "12"]
    assert margins[0] == margins[1] > 512 * MIB


def test_a_line_that_places_its_own_layers_is_mended_too(start):
    line = MODEL, "-ngl", "99", "-c", "48k"
    first = start(*line, log=CUDA_ERROR).json["pools"][0]["planned"]
    assert start(*line).json["pools"][0]["planned"] < first


def test_room_is_never_the_cause_of_a_refusal_and_grows_only_if_it_was_left(start):
    for _ in range(6):
        result = start(MODEL, "-c", "48k", "-ctk", "f16", "--gpu-only", log=CUDA_ERROR)
        assert result.json["fits"]
    assert "A lower -c" in said(result)
    assert start().json["pools"][0]["margin"] < 2 * GIB


def test_a_learnt_driver_is_no_cause_of_a_refusal_either(start):
    line = MODEL, "-c", "48k", "-ctk", "f16", "--gpu-only"
    pool = start(*line).json["pools"][0]
    learning.learn([], [(launches()[0], {"CUDA0": pool["available"] - 10 * MIB})])
    again = start(*line)
    assert again.json["fits"] and "than this command can allow for" in said(again)


def test_a_forced_launch_teaches_nothing(start):
    assert not start(MODEL, "-c", "128k", "--gpu-only", "--force", log=CUDA_ERROR).json["fits"]
    again = start()
    assert (said(again), again.json["changes"]) == ("", [])


def test_a_kill_that_may_have_been_another_programs_counts_for_a_week(start, monkeypatch):
    start()
    monkeypatch.setattr(exit_cause, "_read_oom_kills", lambda path: 1)
    assert "may have been killed" in said(start())
    later = SimpleNamespace(time=lambda: time.time() + 8 * 86400)
    monkeypatch.setattr("llamafit.hardware.measurements.time", later)
    assert said(start()) == ""


@pytest.mark.parametrize("is_router", [False, True])
def test_a_kill_for_ram_leaves_more_of_it(start, monkeypatch, tmp_path, is_router):
    monkeypatch.setattr(detect, "detect_ram", lambda: Ram(16 * GIB, 12 * GIB))
    folder = support.link(tmp_path / "models/a.gguf", MODEL).parent
    line = ["--models-dir", folder] if is_router else [MODEL]
    if is_router:
        monkeypatch.setattr("llamafit.multi.router_models.cached_names", lambda job: [])
    before = start(*line).json["pools"][-1]
    monkeypatch.setattr(exit_cause, "_read_oom_kills", lambda path: 1)
    after = start(*line)
    assert "more of RAM free" in said(after) and "Other programs" not in said(after)
    assert after.json["pools"][-1]["available"] <= before["available"] * 15 / 16
    assert after.json["pools"][-1]["planned"] < before["planned"]


def test_a_kill_of_another_program_does_not_count_after_a_clean_stop(start, monkeypatch):
    start(log=STOPPED)
    monkeypatch.setattr(exit_cause, "_read_oom_kills", lambda path: 1)
    assert said(start()) == ""


def test_an_excess_that_no_driver_explains_costs_only_its_own_model(start):
    before = start().json["pools"][0]
    (record,) = launches()
    learning.learn([], [(record, {"CUDA0": before["planned"] + 3 * GIB})])
    again = start()
    assert again.json["pools"][0]["margin"] > 3 * GIB and "more than planned" in said(again)
    other = start(zoo("llama-3.2-1b")).json["pools"][0]
    assert (other["margin"], other["items"][-1]["source"]) == (before["margin"], "assumed")


@pytest.mark.parametrize(
    ("log", "end"),
    [
        (LOADED + CUDA_ERROR, "vram_error"),
        (NO_BUFFER.format("Vulkan0") + STOPPED + NOT_LOADED, "vram_error"),
        (NO_BUFFER.format("CUDA_Host") + STOPPED + NOT_LOADED, "ram_error"),
        (
            '{"type":"log","time":8,"level":"error","msg":"CUDA error: out of memory\\n"}',
            "vram_error",
        ),
        ("\x1b[31mCUDA error: out of memory\x1b[0m\r\n", "vram_error"),
        (STOPPED + NOT_LOADED, "load_error"),
        (NO_BUFFER.format("CUDA0") + LOADED + STOPPED, "stopped"),
        (CUDA_ERROR + "I slot release\n" * 30, None),
        ("CUDA error: an illegal memory access was encountered\n", None),
        ('D srv request: {"prompt": "Why CUDA error: out of memory?"}\n', None),
        ('D srv request: {"prompt": "' + "out of memory " * 9000 + '"}\n', None),
        (f"[55515] {STOPPED}", None),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_the_end_of_a_log(tmp_path, log, end):
    (path := tmp_path / "log").write_text(log)
    assert read_logged_end(str(path), time.time() - 5) == end
    assert read_logged_end(str(path), time.time() + 5) is None  # it is an earlier server's


def test_a_service_that_restarts_in_a_loop_mends_itself(debian, tmp_path):
    """The driver takes 1.3 GiB more than assumed. Once the server runs, that is seen and kept."""
    ledger = tmp_path / "ledger.json"
    support.run("--version", before=support.on_cards("A:9000:8.6:late=1650", ledger=ledger))
    line = [MODEL, "--server", debian, "--load-mode", "mmap", "--ram", "8G"]
    argv = [*support.joining(ledger), *LLAMAFIT, "serve", *line, "--log-file", tmp_path / "log"]

    def card_plan():
        shown = support.run("flags", *line, "--json", "--alone", before=support.joining(ledger))
        return json.loads(shown.stdout)["pools"][0]

    for failures in range(4):
        with support.serving([*argv, "--no-warmup"], tmp_path) as served:
            if served.started():
                served.call("/completion", {"prompt": [300] * 600, "n_predict": 2})
                assert failures and "ran out of memory" in served.log.read_text()
                plan = card_plan()  # any command that sees the server learns from it
                break
    else:
        pytest.fail("it did not mend itself")
    assert plan["items"][-1]["kind"] == "driver" and plan["items"][-1]["bytes"] > 1650 * MIB
    assert plan["margin"] < 1024 * MIB  # the driver's figure has taken the room's place
