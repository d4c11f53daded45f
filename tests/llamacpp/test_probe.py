import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from llamafit.llamacpp import probe
from llamafit.model.architectures import ARCHITECTURES
from llamafit.units import MIB
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims
from tests.lab.hollow.vocab import Vocab
from tests.support import zoo


def sources(result):
    return {i["kind"]: i["source"] for pool in result.json["pools"] for i in pool["items"]}


def test_one_run_then_none(cli, script, tmp_path):
    server = script(probe=f"echo >>{tmp_path}/runs")
    flags = zoo("tiny-swa"), "--server", server, "--json"
    assert sources(cli("flags", *flags, "--no-probe"))["kv"] == "computed"
    assert sources(cli("flags", *flags))["kv"] == "measured"
    assert sources(cli("flags", *flags, "--cache-ram", "500", "--port", "1"))["kv"] == "measured"
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.usefixtures("lab")
def test_it_leaves_the_users_port_and_log_alone(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_LOG_FILE", str(tmp_path / "a.log"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--port", taken.getsockname()[1], "--log-file", tmp_path / "b.log", "--json"
        result = cli("flags", zoo("tiny-swa"), "--server", support.server("debian"), *flags)
    assert sources(result)["kv"] == "measured" and not list(tmp_path.glob("*.log"))


@pytest.mark.parametrize(("code", "how"), [("sleep 600", "in time"), ("kill -ABRT $$", "crashed")])
def test_a_failure_widens_the_margin(cli, script, monkeypatch, code, how):
    monkeypatch.setattr(probe, "LIMIT_S", 0.3 if "sleep" in code else 30)
    server = script(devices=["CUDA0: A card (8000 MiB, 7000 MiB free)"], probe=code)
    result = cli("flags", zoo("tiny-swa"), "--server", server, "--json")
    assert how in result.json["warnings"][0] and result.json["pools"][0]["margin"] == 512 * MIB


@pytest.mark.parametrize(("sent", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_it_does_not_outlive_llamafit(script, tmp_path, sent, status):
    pid_file = tmp_path / "pid"
    server = script(
        probe=f"sleep 600 & echo $! >{pid_file}.new; mv {pid_file}.new {pid_file}; wait"
    )
    argv = [*support.LLAMAFIT, "serve", zoo("tiny-swa"), "--server", server]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as llamafit:
        support.wait_for(pid_file.exists)
        grandchild = psutil.Process(int(pid_file.read_text()))
        llamafit.send_signal(signal.Signals[sent])
        assert (llamafit.wait(), llamafit.stderr.read()) == (status, b"")
    assert support.wait_for(lambda: support.has_ended(grandchild))


@pytest.mark.usefixtures("lab")
def test_a_model_that_the_build_cannot_load(cli):
    result = cli("serve", zoo("tiny-hybrid"), "--server", support.server("cpu-7423"))
    assert result.is_error(2, "unknown model architecture: 'qwen35'", "update llama.cpp")


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("tiny-swa", "gemma3"), ("tiny-hybrid", "qwen35"), ("tiny-compressed", "deepseek4")],
)
@pytest.mark.usefixtures("lab")
def test_an_unknown_architecture_rests_on_the_probe(cli, monkeypatch, name, architecture):
    """DeepSeek V4 logs an empty cache first, and those that grow after its window."""

    def sizes(*more):
        flags = "-c", "16k", "-np", "2", "--ctx-checkpoints", "5", "--no-mmproj", "--json", *more
        result = cli("flags", zoo(name), "--server", support.server("debian"), *flags)
        mib = {item["kind"]: item["bytes"] / MIB for item in result.json["pools"][0]["items"]}
        return (
            mib["kv"] + mib.get("recurrent", 0),
            mib.get("checkpoints", 0),
            result.json["warnings"],
        )

    cache, checkpoints, _ = sizes()
    monkeypatch.delitem(ARCHITECTURES, architecture)
    measured_cache, bounded_checkpoints, (warning,) = sizes()
    assert (
        measured_cache == pytest.approx(cache, abs=1.5)
        and "rests on what llama-server reports" in warning
    )
    # The bound is all that does not grow: a window's whole cache, and the probes' rounding.
    assert checkpoints <= bounded_checkpoints < 2 * checkpoints + 60
    guessed_cache, _, (warning,) = sizes("--no-probe")
    assert guessed_cache > cache and "errs on the large side" in warning


def test_without_a_probe_an_unknown_hybrid_has_a_state(cli, tmp_path):
    """Not one of its keys is known to describe a state."""
    dims = Dims(32, 4096, 4096, 32, 8, 128, 32768)
    hybrid = archs.llama("Hybrid", Vocab("gpt2", 2048, 1700, "qwen2"), dims)
    hybrid.metadata = {key.replace("llama.", "novel."): v for key, v in hybrid.metadata.items()}
    hybrid.arch = "novel"
    (path,) = hybrid.write(tmp_path / "novel.gguf")
    result = cli("flags", path, "--gpu", "24G", "--ram", "2G", "--json")
    assert {"recurrent", "checkpoints"} <= sources(result).keys()
    assert 0 < int(result.value("--ctx-checkpoints")) < 32


@pytest.mark.usefixtures("lab")
def test_an_unknown_architecture_fits_on_a_tight_card(tmp_path):
    forget = "from llamafit.model.architectures import ARCHITECTURES as A; del A['gemma3']"
    argv = [sys.executable, "-c", f"{forget}; from llamafit.cli import main; main()", "serve"]
    argv += [zoo("gemma-3-12b"), "--server", support.server("debian"), "--cache-ram", "0"]
    cards = support.on_cards(support.RTX_3060, ledger=(ledger := tmp_path / "ledger.json"))
    with support.serving([*cards, *argv], tmp_path) as served:
        assert served.answers()
        context = served.call("/props")["default_generation_settings"]["n_ctx"]
        served.call("/completion", {"prompt": [50] * (context - 16), "n_predict": 1})
        assert "rests on what llama-server reports" in served.log.read_text()
    (card,) = json.loads(ledger.read_text())["cards"]
    assert card["failures"] == 0 and card["min_free"] < 640 * MIB and context > 16384


@pytest.mark.parametrize("build", ["cpu-7423", "debian"])
@pytest.mark.usefixtures("lab")
def test_auto_is_understood_by_every_build(cli, build):
    flags = "-np", "auto", "-ngl", "auto", "--server", support.server(build), "--json"
    assert sources(cli("flags", zoo("tiny-swa"), *flags))["kv"] == "measured"


@pytest.mark.usefixtures("lab")
def test_a_flag_that_the_build_refuses(cli):
    flags = "-ot", "ffn=CPU_nonsense", "--server", support.server("debian")
    assert cli("flags", zoo("tiny-swa"), *flags).is_error(2, "unknown buffer type")


def test_an_old_build_that_refuses_a_flag_names_a_build_that_has_it(cli, lab):
    flags = "--server", support.server("cpu-7423"), "--spec-type", "ngram-mod"
    assert cli("flags", zoo("tiny-swa"), *flags).is_error(2, "--spec-type", "Build 7880 has it")


MODEL_LOG = """common_params_fit_impl: getting device memory data for initial parameters:
load_tensors: offloaded 65/65 layers to GPU
|   - CUDA0 (RTX)        | 24576 = 24276 + (10573 =  9169 +    1056 +     348) +      -10273 |
|   - Host               |                    549 =   417 +       0 +     132                |
"""
DRAFT_LOG = """load_tensors: offloaded 29/29 layers to GPU
|   - CUDA0 (RTX)        | 24576 = 24276 + (1534 =   604 +     896 +      34) +       -1234 |
"""
EXTRA = "operator(): getting device memory data for the extra model at a context size of 8192:\n"


@pytest.mark.parametrize("log", [MODEL_LOG + EXTRA + DRAFT_LOG, DRAFT_LOG + MODEL_LOG])
def test_a_drafts_table_is_told_from_the_models(log):
    """Build 11669 logs it after the model's, and builds of summer 2026 before."""
    result = probe.parse(log)
    assert result.rows["CUDA0"].model_bytes == 9169 * MIB and result.layer_count == 65
    assert result.draft_rows == {"CUDA0": (604 * MIB, 896 * MIB, 34 * MIB)}


@pytest.mark.usefixtures("lab")
def test_a_variable_whose_flag_the_build_lacks_is_not_spelled_out(cli, monkeypatch):
    monkeypatch.setenv("MTMD_BACKEND_DEVICE", "CPU")
    result = cli("flags", zoo("tiny-dense"), "--server", support.server("cpu-9222"), "--json")
    assert sources(result)["kv"] == "measured"
