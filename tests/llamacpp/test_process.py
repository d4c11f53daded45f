"""The server as a child. On Windows llamafit cannot replace itself with it, and so waits."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from llamafit.llamacpp import process


def test_windows_runs_a_child_in_a_job_and_takes_its_status(monkeypatch, kernel32):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(signal, "SIGBREAK", 21, raising=False)
        with pytest.raises(SystemExit) as end:
            process.become([sys.executable, "-c", "raise SystemExit(7)"], os.environ)
    assert end.value.code == 7
    kernel32.AssignProcessToJobObject.assert_called_once()


def test_on_windows_ctrl_break_is_left_to_the_server(monkeypatch, kernel32):
    handlers = {}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(signal, "SIGBREAK", 21, raising=False)
        patch.setattr(signal, "signal", handlers.__setitem__)
        patch.setattr(subprocess, "Popen", lambda *_, **__: SimpleNamespace(pid=1, wait=lambda: 7))
        with pytest.raises(SystemExit, match="7"):
            process.become(["llama-server"], {})
    assert handlers == {signal.SIGINT: signal.SIG_IGN, 21: signal.SIG_IGN}


def test_endless_output_is_cut_off():
    flood = "import sys\nwhile True: sys.stdout.write('x' * 60000)"
    output = process.run([sys.executable, "-c", flood], os.environ, 60)
    assert not output.timed_out and 30 << 20 < len(output.text) < 40 << 20
