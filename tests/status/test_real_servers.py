"""`status` on real servers."""

import concurrent.futures
import json
import signal
import subprocess

import psutil
import pytest

from llamafit import storage
from llamafit.cli import status as status_command
from tests import support
from tests.support import LLAMAFIT, zoo

pytestmark = pytest.mark.usefixtures("lab")
REQUEST = {"prompt": [50] * 300, "n_predict": 60, "ignore_eos": True}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Other tests keep the machine busy, so a server may be slow to answer."""
    monkeypatch.setattr(status_command, "_ANSWER_LIMIT_S", 30)


@pytest.fixture
def serve(tmp_path):
    def start(*words, build="debian", port=None):
        argv = [*LLAMAFIT, "serve", *words, "-c", "1k", "-t", "1", "--no-probe"]
        return support.serving([*argv, "--server", support.server(build)], tmp_path, port)

    return start


@pytest.fixture
def server_now(cli):
    def look(*words):
        (server,) = cli("status", "--json", *words).json["servers"]
        return server

    return look


def test_the_figures_are_the_servers_own_and_outlive_it(cli, serve, server_now, tmp_path):
    draft = ["-md", zoo("tiny-dense"), "--spec-type", "draft-simple", "--spec-draft-p-min", "0"]
    with serve(zoo("tiny-dense"), *draft, "--log-file", tmp_path / "log") as served:
        assert served.started()
        timings = [served.call("/completion", REQUEST)["timings"] for _ in "12"]
        total = {key: sum(each[key] for each in timings) for key in timings[0]}
        server = server_now()
        assert server["state"] == "running"
        assert served.call("/props")["build_info"].startswith(f"b{server['build']}-")
        measured = server["measured"]
        assert measured["generation_tps"] == pytest.approx(120e3 / total["predicted_ms"], 0.01)
        assert measured["reused"] == pytest.approx(total["cache_n"] / 600)
        assert measured["accepted"] == pytest.approx(total["draft_n_accepted"] / total["draft_n"])
        assert measured["requests_waiting"] == 0 and server["estimated"]["generation_tps"]
        served.process.terminate()
        served.process.wait()
    ended = server_now()
    assert (ended["state"], ended["end"], ended["running"]) == ("ended", "stopped", False)
    assert ended["measured"]["generation_tps"] == measured["generation_tps"]
    assert str(tmp_path) not in cli("status", "--json").out


def test_a_key_is_used_and_never_stored(cli, serve, server_now, monkeypatch, tmp_path):
    with serve(zoo("tiny-dense"), "--api-key", "s3cret", "--api-prefix", "/llm") as served:
        support.wait_for(lambda: "no request yet" in cli("status", "--api-key=s3cret").out)
        served.call("/llm/completion", REQUEST, "s3cret")
        assert server_now("--api-key", "other, s3cret")["measured"]["generation_tps"]
        for words, said in (((), "LLAMA_API_KEY"), (("--api-key", "wröng"), "refused")):
            server = server_now(*words)
            assert server["measured"]["generation_tps"] is None and server["pools"][0]["used"]
            assert said in server["warnings"][0]
        monkeypatch.setenv("LLAMA_API_KEY", "s3cret")
        assert server_now()["measured"]["generation_tps"]
        assert "s3cret" not in str([cli("status", "--details"), cli("status", "--json")])
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]


def test_a_unix_socket_in_the_home_folder(serve, server_now, cli, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("h")))
    with serve(zoo("tiny-dense"), "--host", home / "a.sock", port=1):
        support.wait_for(lambda: '"requests_waiting": 0' in cli("status", "--json").out)
        assert server_now()["addresses"] == ["~/a.sock"]


@pytest.mark.parametrize("build", ["debian", "cpu-9222"])
def test_a_router_with_a_model_that_died(cli, serve, server_now, tmp_path, build):
    for name in ("alive", "dead", "idle"):
        support.link(tmp_path / f"models/{name}.gguf", zoo("tiny-dense"))
    with serve("--models-dir", tmp_path / "models", "--api-key", "K", build=build) as served:
        assert served.started()
        for name in ("alive", "dead"):
            served.call("/completion", REQUEST | {"model": name}, "K")
        router = psutil.Process(served.process.pid)
        (dead,) = (child for child in router.children() if "dead" in child.cmdline())
        dead.kill()
        support.wait_for(lambda: support.has_ended(dead))

        server = server_now("--api-key", "K")
        states = {model["name"]: model["state"] for model in server["models"]}
        assert states == {"alive": "running", "dead": "died", "idle": "unloaded"}
        assert server["models"][0]["measured"]["longest_request"] == 359
        assert any(text.startswith("dead: Its process died") for text in server["warnings"])
        assert str(tmp_path) not in json.dumps(server)
        assert "Not loaded: idle." in cli("status", "--api-key", "K").out

        without_key = server_now()["models"][0]
        assert (without_key["state"], without_key["measured"]["prompt_tps"]) == ("running", None)
        assert not any("idle" in child.cmdline() for child in router.children() if child != dead)


@pytest.mark.parametrize("build", ["debian", "cpu-9222"])
def test_a_server_falls_asleep_while_it_is_watched_and_stays_so(serve, server_now, build):
    with serve(zoo("tiny-dense"), "--sleep-idle-seconds", "1", build=build) as served:
        assert served.answers()
        support.wait_for(lambda: server_now()["state"] == "sleeping", 30)
        assert bool(server_now()["measured"]["prompt_tps"]) == (build == "debian")
        assert served.call("/props")["is_sleeping"]


def test_a_queue_then_a_hung_server_then_a_killed_one(cli, serve, server_now, monkeypatch):
    endless = REQUEST | {"n_predict": -1}
    with (
        concurrent.futures.ThreadPoolExecutor() as clients,
        serve(zoo("tiny-dense"), "-np", "1", "--context-shift") as served,
    ):
        assert served.started()
        for _ in "123":
            clients.submit(served.call, "/completion", endless)
        support.wait_for(lambda: "`--users 3`" in cli("status").out)

        served.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(status_command, "_ANSWER_LIMIT_S", 0.1)
        support.wait_for(lambda: psutil.Process(served.process.pid).status() == "stopped")
        server = server_now()
        assert server["state"] == "unresponsive" and "kill -CONT" in server["warnings"][0]
    server = server_now()
    assert server["state"] == "ended" and server["addresses"] == []
    assert "no longer running" in cli("status").out


def test_a_queue_that_takes_every_thread_is_not_taken_for_a_hang(cli, serve, monkeypatch):
    monkeypatch.setattr(status_command, "_ANSWER_LIMIT_S", 0.2)
    flags = "-np", "1", "--context-shift", "--threads-http", "2"
    with (
        concurrent.futures.ThreadPoolExecutor(4) as clients,
        serve(zoo("tiny-dense"), *flags, build="cpu-7423") as served,
    ):
        assert served.started()
        for _ in "1234":
            clients.submit(served.call, "/completion", REQUEST | {"n_predict": -1})
        support.wait_for(lambda: "Requests probably wait" in cli("status").out, 30)


def test_a_line_with_no_plan_is_shown_and_metrics_can_stay_off(
    serve, server_now, monkeypatch, tmp_path
):
    monkeypatch.setenv("LLAMA_ARG_ENDPOINT_METRICS", "0")
    with serve(zoo("tiny-dense")) as served:
        assert served.answers()
        assert "LLAMA_ARG_ENDPOINT_METRICS" in server_now()["warnings"][0]
    (tmp_path / "empty").mkdir()
    with serve("--models-dir", tmp_path / "empty") as served:
        assert served.started()
        server = server_now()
        assert (server["pid"], server["pools"], server["warnings"]) == (served.process.pid, [], [])


def test_watch_looks_again_until_ctrl_c():
    with subprocess.Popen([*LLAMAFIT, "status", "--watch"], stdout=subprocess.PIPE) as watch:
        lines = [watch.stdout.readline() for _ in "123"]
        watch.send_signal(signal.SIGINT)
    assert lines[0] == lines[2] and b"no server yet" in lines[0] and watch.returncode == 130
    assert not storage.folder("state").exists()
