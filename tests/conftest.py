import contextlib
import io
import json
import locale
import logging
import os
import platform
import shlex
import shutil
import signal
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from llamafit import cli as command_line
from llamafit.hardware import detect
from llamafit.hardware.cpu import Cpu
from llamafit.hardware.ram import Ram
from llamafit.launch import record as running
from llamafit.units import GIB
from tests import support

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile("quick")

_INHERITED = ("LLAMA_", "LLAMAFIT_", "GGML_", "CUDA_VISIBLE", "NO_COLOR", "FORCE_COLOR", "COLUMNS")
_INHERITED += ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "OLLAMA_")

# A shell starts a background job with Ctrl-C ignored, which the programs under test inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _never_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _never_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _never_skipped_in_ci((yield))


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    """No test reads or writes the settings, caches or records of whoever runs it."""
    for name in list(os.environ):
        if name.startswith(_INHERITED) and name != "LLAMAFIT_LAB":
            monkeypatch.delenv(name)
    for kind in ("cache", "state", "config"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))


@pytest.fixture
def lab():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the lab's llama-server builds are for Linux on x86-64")
    if not shutil.which("gcc"):
        pytest.skip("the simulated cards need gcc")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def value(self, flag):
        argv = self.json["argv"]
        return argv[argv.index(flag) + 1]

    def is_error(self, status, *phrases):
        assert (self.status, self.out) == (status, ""), self
        assert self.err.startswith("llamafit: ") and self.err.count("\n") == 1, self.err
        assert all(phrase in self.err for phrase in phrases), self.err
        return True


@pytest.fixture
def cli(monkeypatch):
    """Runs the command line in this process, on a machine with 64 GiB, no GPU and no server."""
    monkeypatch.setattr(detect, "detect_ram", lambda: Ram(64 * GIB, 56 * GIB))
    monkeypatch.setattr(detect, "read_cpu", lambda: Cpu(8, 8, 16))
    monkeypatch.setattr(detect, "read_cards", list)
    monkeypatch.setattr(running, "read_cards", list)
    monkeypatch.setattr(detect, "_is_apple_silicon", bool)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(locale, "getencoding", lambda: "UTF-8")
    folders = os.environ["PATH"].split(os.pathsep)
    without = [folder for folder in folders if not shutil.which("llama-server", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(without))

    def run(*words):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
        monkeypatch.setattr(sys, "argv", ["llamafit", *map(str, words)])
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as end,
        ):
            command_line.main()
        logging.getLogger("llamafit").setLevel(logging.NOTSET)  # --debug ends with its process
        return Result(end.value.code, *(os.fsdecode(s.buffer.getvalue()) for s in (out, err)))

    return run


@pytest.fixture
def script(lab, tmp_path):
    """Writes a wrapper around a real build. Each keyword is shell code for one kind of call."""

    def write(build="cpu-9222", devices=None, **cases):
        if devices is not None:
            text = "\n  ".join(["Available devices:", *devices])
            cases["listing"] = f"printf '%s\\n' {shlex.quote(text)}; exit"
        patterns = {"help": "*--help*", "listing": "*--list-devices*", "probe": '*"--fit on"*'}
        lines = [f"{patterns[kind]}) {code} ;;" for kind, code in cases.items()]
        path = tmp_path / "llama-server"
        real = shlex.quote(support.server(build))
        path.write_text(
            f'#!/bin/sh\nreal={real}\ncase "$*" in\n{chr(10).join(lines)}\nesac\nexec $real "$@"\n'
        )
        path.chmod(0o755)
        return path

    return write
