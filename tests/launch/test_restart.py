"""A restart while the old server is still ending."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from llamafit.hardware.launch_record import Setup
from llamafit.launch import restart
from llamafit.launch.record import write_record
from tests import support
from tests.support import LLAMAFIT, zoo

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux shows a process's signals")

LISTEN = "port = socket.create_server(('127.0.0.1', 0))"
CATCH = "signal.signal(signal.SIGTERM, lambda *_: None)"
# Holds the server between the closing of its port and its exit, until a file exists.
SLOW_EXIT = """
#include <stdlib.h>
#include <unistd.h>
__attribute__((destructor)) static void hold(void) {
    const char *path = getenv("RELEASE");
    if (path && !access(getenv("HOLD"), F_OK)) while (access(path, F_OK)) usleep(10000);
}
"""


@contextlib.contextmanager
def stand_in(*lines, program=sys.executable, variables=None):
    code = "\n".join(["import signal, socket", *lines, "print(flush=True)", "input()"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "-Sc", code], env=variables, **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture
def waits_for(cli, stored_server, monkeypatch, caplog):
    """Says whether a command waits in vain for this process, and then goes on."""
    monkeypatch.setattr(restart, "LIMIT_S", 0)

    def run(process):
        server = stored_server()
        assert cli("flags", zoo("tiny-dense"), "--server", server, "--no-probe").status == 0
        return str(process.pid) in caplog.text and "has not ended" in caplog.text

    return run


@pytest.mark.parametrize(
    ("lines", "is_ending"),
    [([], False), ([LISTEN], False), ([LISTEN, CATCH], False), ([CATCH], True)],
    ids=["starting", "loading", "healthy", "port closed"],
)
def test_only_a_server_that_has_closed_its_port_is_waited_for(waits_for, lines, is_ending):
    with stand_in(*lines) as server:
        write_record(server.pid, "", [], [], False, Setup())
        assert waits_for(server) == is_ending


def test_a_signal_that_is_still_to_be_delivered(waits_for):
    block = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])"
    with stand_in(LISTEN, block) as server:
        write_record(server.pid, "", [], [], False, Setup())
        server.terminate()
        assert waits_for(server)


def test_a_zombie_holds_nothing(waits_for):
    with stand_in(LISTEN, CATCH) as server:
        write_record(server.pid, "", [], [], False, Setup())
        os.kill(server.pid, signal.SIGKILL)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        assert not waits_for(server)


def test_a_model_whose_router_was_killed(waits_for, monkeypatch):
    # Under the server's own name, tests that run at the same time would wait for it too.
    monkeypatch.setattr(restart, "is_named_as_server", lambda name: name == "orphan")
    rename = "open('/proc/self/comm', 'w').write('orphan')"
    with stand_in(
        LISTEN, rename, variables=os.environ | {"LLAMA_SERVER_ROUTER_PORT": "1"}
    ) as child:
        assert waits_for(child)


def test_a_restart_gets_the_card_that_the_old_server_frees(debian, tmp_path):
    library, hold, release = (tmp_path / name for name in ("slow.so", "hold", "release"))
    compile_it = ["gcc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(compile_it, input=SLOW_EXIT, text=True, check=True)
    slow = os.environ | {"LD_PRELOAD": str(library), "HOLD": str(hold), "RELEASE": str(release)}
    ledger = tmp_path / "ledger.json"
    line = [*LLAMAFIT, "serve", zoo("llama-3.2-1b"), "-c", "4096", "--server", debian]
    line += ["--no-probe", "--json"]
    on_card = support.on_cards("A:2500:8.6", ledger=ledger)
    with support.serving([*on_card, *line], tmp_path, env=slow) as old:
        assert old.started()
        hold.touch()
        old.process.terminate()
        with subprocess.Popen(
            [*support.joining(ledger), *line, "--dry-run"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as new:
            said = new.stderr.readline()
            release.touch()
            plan = json.loads(new.communicate()[0])
    assert said.startswith("Waiting") and str(old.process.pid) in said
    assert plan["fits"] and plan["spilled"] == 0
