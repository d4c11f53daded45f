"""What llamafit does not understand, it starts as it was given."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType

from llamafit.launch.record import launches
from llamafit.llamacpp.secrets import masked_words
from tests import support
from tests.lab.hollow.writer import Tensor, write_file

TINY = support.zoo("tiny-dense")
# ik_llama.cpp's gpt_params_print_usage indents every entry, and its --help exits with 1.
IK_HELP = """usage: llama-server [options]

general:

  -h,    --help, --usage          print usage and exit
  -c,    --ctx-size N             size of the prompt context (default: 0, 0 = loaded from model)
  -fmoe, --fused-moe              enable fused MoE (default: disabled)
         --port PORT              port to listen (default: 8080)
"""


@pytest.fixture
def ik(script):
    return script(help=f"printf %s {shlex.quote(IK_HELP)}; exit 1")


def test_ik_llama_cpp_serves_with_a_warning(ik, tmp_path):
    line = [*support.LLAMAFIT, "serve", TINY, "-c", "512", "--server", ik]
    with support.serving(line, tmp_path) as served:
        assert served.answers()
        log = " ".join(served.log.read_text(errors="replace").split())
    assert "passed on with no plan" in log and "ik_llama.cpp" in log


@pytest.mark.parametrize(
    ("flags", "is_asked"), [([], True), (["--sleep-idle-seconds", "9"], False)]
)
def test_status_asks_a_fork_for_its_speeds_unless_it_may_sleep(
    cli, ik, monkeypatch, flags, is_asked
):
    monkeypatch.setattr("llamafit.llamacpp.process.become", lambda *_: None)
    cli("serve", "-m", TINY, *flags, "--server", ik)
    (record,) = launches()
    assert record.setup.may_ask_metrics == is_asked


def test_its_own_flags_reach_it_unchanged(cli, ik):
    line = (
        "-m",
        TINY,
        "-fa",
        "-fmoe",
        "-ctk",
        "q6_0",
        "--fit",
        "-ser",
        "7,1",
        "--api-key",
        "hunter2",
    )
    result = cli("serve", *line, "--server", ik, "--dry-run")
    assert shlex.split(result.out) == [str(ik), *line] and "hunter2" not in result.err
    assert cli("flags", *line, "--server", ik).out.splitlines() == list(line)
    assert cli("explain", *line[:2], "--server", ik).is_error(4, "ik_llama.cpp", "llamafit serve")


def test_a_value_that_only_a_fork_knows(cli, script):
    fork = script()
    fork.write_text(fork.read_text().replace('case "$*" in', 'case "$*" in\n*graph*) exit 0 ;;'))
    result = cli("flags", TINY, "-sm", "graph", "--server", fork, "--json")
    assert result.json["argv"][1:] == ["-m", TINY, "-sm", "graph"]
    assert (result.json["fits"], result.json["starts"]) == (None, True)
    assert cli("flags", TINY, "-sm", "other", "--server", fork).is_error(2, "-sm", "layer")


def test_an_architecture_whose_shape_cannot_be_read(cli, debian, tmp_path):
    keys = {"general.architecture": "next-year", "next-year.block_count": 1}
    tensor = Tensor("token_embd.weight", (32, 32), GGMLQuantizationType.F32)
    path = write_file(tmp_path / "new.gguf", keys, [tensor])
    result = cli("serve", path, "-c", "512", "--server", debian, "--dry-run")
    assert shlex.split(result.out) == [debian, "-m", str(path), "-c", "512"]
    assert "next-year" in result.err


def test_an_empty_router_starts_as_the_real_one_does(debian, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "models").mkdir()
    ours = [*support.LLAMAFIT, "serve", "--server", debian]
    for start in ([debian], ours, [*ours, "--models-dir", tmp_path / "models"]):
        with support.serving(start, tmp_path) as served:
            assert served.started() and served.call("/models")["data"] == []


def test_a_forks_switch_does_not_take_the_next_word(cli, ik):
    result = cli("serve", "--server", ik, "--fit", TINY, "--fit", "--dry-run")
    assert shlex.split(result.out) == [str(ik), "--fit", "-m", TINY, "--fit"]


def test_the_limits_that_need_a_plan_are_named(cli, ik):
    result = cli("flags", TINY, "--server", ik, "--ram", "1G", "--gpu-only", "--json")
    assert "With no plan, the server is not held to --ram, --gpu-only." in result.json["warnings"]


def test_a_secret_with_underscores_in_its_flag_is_masked():
    assert "hunter2" not in str(masked_words(["--mcp_servers_json", '{"a":"hunter2"}']))


@pytest.fixture
def through_link(debian, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    link = support.link(tmp_path / "llama-server", Path(sys.executable).with_name("llamafit"))
    return [link, "--server", debian]


def test_the_link_refuses_a_mistake_in_llamafits_own_options(through_link):
    for options in (["--vram", "2G,2G"], ["--users", "2", "-np", "4"], ["--discrete", "X"]):
        line = [*through_link, "-m", TINY, "--dry-run", *options]
        result = subprocess.run(line, capture_output=True, text=True)
        assert result.returncode == 2 and options[0] in result.stderr


def test_the_link_starts_a_router_whose_files_are_not_there_yet(debian, through_link, tmp_path):
    (preset := tmp_path / "models.ini").write_text(f"[a]\nmodel = {tmp_path}/later.gguf\n")
    for start in ([debian], through_link):
        with support.serving([*start, "--models-preset", preset], tmp_path) as served:
            assert served.started() and served.call("/models")["data"][0]["id"] == "a"
