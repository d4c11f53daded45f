"""What a new user runs into: typing mistakes, busy ports, odd terminals and misplaced keys."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import filelock
import psutil
import pytest

from llamafit import storage
from llamafit.errors import LlamafitError
from llamafit.hardware import exit_cause, launch_record
from llamafit.launch import input_checks as slow_patterns
from llamafit.launch import typos
from llamafit.llamacpp.build import read_server
from llamafit.units import MIB
from tests import support
from tests.support import zoo

TINY = zoo("tiny-dense")
KEY = "hunter2"


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("terminal", ["", "1"])
@pytest.mark.parametrize("columns", ["0", "1", "-5", "wide", "²", "9" * 30])
def test_any_width_shows_a_refusal(cli, monkeypatch, columns, terminal):
    with monkeypatch.context() as patch:  # pytest reads COLUMNS too, when it reports this test
        for name, value in {"COLUMNS": columns, "LINES": columns, "FORCE_COLOR": terminal}.items():
            patch.setenv(name, value)
        result = cli("flags", TINY, "--gpu", "1G", "--ram", "16M")
    assert result.status == 3 and "--ram" in result.err


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["--gpu-onyl"], "--gpu-only"),
        (["--ctx", "16k"], "--ctx-size"),
        (["--context=16k"], "--ctx-size"),
        (["-ctx-size", "16k"], "--ctx-size"),
        (["--ngl", "99"], "-ngl"),
        (["--dryrun"], "--dry-run"),
        (["--jsno"], "--json"),
        (["--JINJA"], "--jinja"),
        (["--temprature", "0.2"], "--temperature"),
        (["--flash"], "--flash-attn"),
    ],
)
def test_a_mistyped_flag_gets_the_nearest_with_no_server(cli, words, meant):
    assert cli("explain", TINY, *words).is_error(2, f"Did you mean {meant}?")


def test_a_mistyped_flag_is_refused_only_if_the_server_refuses_it(cli, debian, script):
    line = "flags", TINY, "--no-probe", "--ctx", "16k"
    assert cli(*line, "--server", debian).is_error(2, "Did you mean --ctx-size?")
    assert "--ctx\n16k\n" in cli(*line, "--server", debian, "--force").out
    lenient = script()
    lenient.write_text(lenient.read_text().replace("case", '[ "$1" = --ctx ] && exit\ncase', 1))
    assert "--ctx\n16k\n" in cli(*line, "--server", lenient).out


@pytest.mark.parametrize("words", [["--draft-min", "1"], ["-fmoe"], ["--run-time-repack"]])
def test_a_flag_of_another_build_or_of_a_fork_is_no_mistake(cli, words):
    assert cli("explain", TINY, "--quiet", *words).status == 0


def test_the_usual_flags_include_the_newest_builds(debian):
    assert read_server(debian, {}).capabilities.arities.keys() <= typos.usual_names()


def test_the_help_sets_the_everyday_options_apart(cli):
    everyday, rest = cli("serve", "--help").out.split("More options:")
    assert all(f"\n  {name}" in everyday for name in ("-c", "--port", "--users", "--dry-run"))
    assert "--pcie" in rest and "--pcie" not in everyday


@pytest.mark.parametrize(
    ("typed", "meant"), [("sevre", "serve"), ("device", "devices"), ("help", "--help")]
)
def test_a_mistyped_command(cli, typed, meant):
    assert cli(typed).is_error(2, f"`llamafit {meant}`")


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize(
    "words",
    [
        ["--apikey", KEY],
        [f"--apikey={KEY}"],
        ["--api-kye", KEY],
        ["-api-key", KEY],
        ["--hftoken", KEY],
        [f"--api-key {KEY}"],
        [f"--api-key:{KEY}"],
        [f"--temp 0.2 --api-key={KEY}"],
        ["--temp", f"0.2 --api-key {KEY}"],
        ["-c", f"4096 --api-key {KEY}"],
        ["--ram", f"4G --api-key {KEY}"],
        ["-m", f"{TINY} --api-key {KEY}"],
        ["--connect-code", KEY],
        ["--mcp-servers-json", json.dumps({"env": {"TOKEN": KEY}})],
    ],
)
def test_a_key_is_never_echoed(cli, words, force):
    result = cli("explain", "-m", TINY, *words, *force, "--json")
    assert result.status in (0, 2) and KEY not in result.out + result.err


def test_what_only_looks_like_a_key_is_shown(cli):
    words = ["--api-key-file", "keys.txt", "--image-min-tokens", "77", "--api-prefix", "/llm"]
    assert " ".join(words) in " ".join(cli("explain", TINY, *words, "--json").json["argv"])


def test_a_pattern_that_backtracks_without_end_is_refused(cli, monkeypatch):
    monkeypatch.setattr(slow_patterns, "LIMIT_S", 0.3)
    sound, endless = ".*ffn_.*_exps.*=CPU", "(.*)*x$=CPU"
    line = "explain", zoo("tiny-moe"), "--gpu", "8G", "--quiet", "-ot"
    assert cli(*line, sound).status == 0
    assert cli(*line, f"{sound},{endless}").is_error(2, "(.*)*x$", "too long")


def test_a_port_that_would_wrap_around_is_not_dialled(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] + 65536
        url = f"http://127.0.0.1:{port}/model.gguf"
        assert cli("explain", url).is_error(2, "65535")
        assert cli("explain", TINY, "--rpc", f"127.0.0.1:{port}").is_error(2, "65535")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_busy_port_is_found_before_the_model_is_looked_at(
    cli, stored_server, busy_port, monkeypatch
):
    line = "serve", "absent.gguf", "--server", stored_server()
    assert cli(*line, "--port", busy_port).is_error(1, f"port {busy_port}", f"PID {os.getpid()}")
    assert cli(*line, "--port", busy_port + 65536).is_error(2, "--port", "65535")
    for words in (["--dry-run"], ["--reuse-port"], ["--host", "server.sock"]):
        assert cli(*line, "--port", busy_port, *words).is_error(2, "absent.gguf")
    monkeypatch.setenv("LLAMA_ARG_PORT", str(busy_port))
    assert cli(*line).is_error(1, "in use")
    assert cli(*line, "--port", support.free_port()).is_error(2, "absent.gguf")


def test_the_default_port_is_the_builds(debian):
    builds = debian, support.server("cpu-9222")
    assert [read_server(path, {}).capabilities.default_port for path in builds] == [9931, 8080]


def test_a_wait_for_the_lock_is_announced_and_never_ends_unlocked(monkeypatch, caplog):
    entered, acquire, time_share = threading.Event(), filelock.FileLock.acquire, 0.05
    monkeypatch.setattr(
        filelock.FileLock, "acquire", lambda lock, timeout: acquire(lock, timeout * time_share)
    )

    def launch():
        with storage.launch_lock():
            entered.set()

    with storage.launch_lock():
        (second := threading.Thread(target=launch)).start()
        support.wait_for(lambda: f"Waiting for another llamafit (PID {os.getpid()})" in caplog.text)
        assert not entered.is_set()
    second.join()
    assert entered.is_set()

    time_share = 0
    with storage.launch_lock(), pytest.raises(LlamafitError, match="one at a time"):
        launch()


def write_record(**changes):
    record = json.loads((support.ROOT / "tests/data/launch-0.1.0.json").read_text())
    record["promises"][0] |= changes.pop("reservation", {})
    storage.write_json(storage.folder("state") / "launch-1-1.json", record | changes)


@pytest.mark.parametrize("number", [10**400, -(10**400), 1e308, float("inf"), float("nan")])
@pytest.mark.parametrize(
    "field", ["pid", "process_start", "started_at", "planned_bytes", "mapped_bytes", "kill_counts"]
)
def test_a_huge_number_in_a_record_does_no_harm(cli, field, number):
    parent = psutil.Process().parent()
    changes = {"pid": parent.pid, "process_start": launch_record.process_start(parent)}
    if field.endswith("_bytes"):
        changes["reservation"] = {field: number}
    elif field == "kill_counts":
        changes |= {"pid": 0, field: {"machine": 0, "cgroup_limit_bytes": number}}
    else:
        changes[field] = number
    write_record(**changes)
    assert cli("explain").status == cli("status").status == cli("devices").status == 0


def test_a_server_that_its_cgroup_killed(cli, tmp_path):
    group = tmp_path / "sys/fs/cgroup/llm.service"
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/llm.service\n")
    (tmp_path / "proc/vmstat").write_text("nr_free_pages 5\noom_kill 3\n")
    (group / "memory.max").write_text(f"{512 * MIB}\n")
    (group / "memory.events").write_text("oom 0\noom_kill 0\n")
    before, started_at = exit_cause.read_kill_counts(tmp_path), psutil.boot_time() + 1
    assert exit_cause.guess_exit_cause(before, started_at, tmp_path).cause == "other"
    assert exit_cause.guess_exit_cause(before, started_at - 3600, tmp_path).cause == "restart"

    (group / "memory.events").write_text("oom 1\noom_kill 1\n")
    write_record(pid=0, started_at=started_at, kill_counts=vars(before))
    assert "probably killed" in (shown := cli("status").out) and "limit of 512 MiB" in shown

    (group / "memory.events").unlink()
    (tmp_path / "proc/vmstat").write_text("oom_kill 4\n")
    assert exit_cause.guess_exit_cause(before, started_at, tmp_path) == ("machine", 512 * MIB)


@pytest.fixture
def link(debian, tmp_path, monkeypatch):
    """llamafit under the server's name, ahead of the real one on PATH."""
    path = tmp_path / "bin/llama-server"
    path.parent.mkdir()
    path.symlink_to(Path(sys.executable).with_name("llamafit"))
    folders = [path.parent, Path(debian).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    return path


def test_a_link_named_llama_server_plans_and_status_shows_its_address(cli, link, tmp_path):
    with support.serving(["llama-server", "-m", TINY, "-c", "1k"], tmp_path) as served:
        assert served.answers()
        (status,) = cli("explain", "--json").json["servers"]
        assert status["pid"] == served.process.pid and "1,024 tokens" in status["summary"]
        assert status["addresses"] == [f"http://127.0.0.1:{served.port}"]
        assert f"at http://127.0.0.1:{served.port}" in cli("status").out


def test_the_link_leaves_to_the_server_what_it_cannot_plan(link, debian):
    def run(*words):
        return subprocess.run([link, *words], capture_output=True, text=True, check=True)

    assert "--ctx-size" in run("--help").stdout
    assert run("--gpt-oss-20b-default", "--dry-run").stdout == f"{debian} --gpt-oss-20b-default\n"
    for line in (["-m", "missing.gguf"], ["-m", TINY, "-c", "many"], ["-m", TINY, "-dev", "CUDA7"]):
        result = run(*line, "--dry-run")
        assert result.stdout.split() == [debian, *line] and "no plan" in result.stderr


def test_the_link_starts_what_would_load(link, tmp_path):
    """The weights are mapped, so the server alone loads them however little RAM there is."""
    line = "-m", zoo("deepseek-v3"), "-c", "512", "--no-repack", "--dry-run", "--json"
    plan = json.loads(subprocess.check_output([link, *line]))
    assert plan["starts"] and not plan["fits"]


@support.not_on_windows("the script is for sh")
def test_a_script_that_leads_back_to_llamafit_is_no_server(cli, tmp_path):
    script = tmp_path / "llama-server"
    script.write_text(f'#!/bin/sh\nexec {sys.executable} -m llamafit serve --server "$0" "$@"\n')
    script.chmod(0o755)
    assert cli("flags", TINY, "--server", script).is_error(4, "llamafit again")
