"""Printed commands. tests/lab/windows/check.py pastes such lines into cmd itself."""

import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from llamafit import shell
from llamafit.shell import ShellCommand
from tests import support

PROGRAM = r"C:\Program Files\llama-server.exe"


@pytest.mark.parametrize(
    ("word", "in_cmd", "in_powershell_5", "in_powershell_7"),
    [
        (r"C:\m\a.gguf", r"C:\m\a.gguf", r"C:\m\a.gguf", r"C:\m\a.gguf"),
        ("(up|down)=CPU,^o", '"(up|down)=CPU,^o"', '"(up|down)=CPU,^o"', '"(up|down)=CPU,^o"'),
        ("3,1", '"3,1"', '"3,1"', '"3,1"'),
        ("it's $x", '"it\'s $x"', "'it''s $x'", "'it''s $x'"),
        ("%PATH%", '%"PATH"%', '"%PATH%"', '"%PATH%"'),
        ('{"a":1}', r'^"{\^"a\^":1}^"', r'--% "{\"a\":1}"', """'{"a":1}'"""),
        ("", '""', '--% ""', '""'),
        ("my dir\\", r'"my dir\\"', r'--% "my dir\\"', '"my dir\\"'),
    ],
)
def test_a_word_in_each_windows_shell(word, in_cmd, in_powershell_5, in_powershell_7):
    command = ShellCommand([PROGRAM, word])
    assert command.line(shell="cmd") == f'"{PROGRAM}" {in_cmd}'
    assert command.line(shell="powershell") == f'& "{PROGRAM}" {in_powershell_5}'
    assert command.line(shell="pwsh") == f'& "{PROGRAM}" {in_powershell_7}'


def test_variables_are_changed_in_each_shells_own_way():
    command = ShellCommand(["llama-server"], {"A": None, "B": "x y"})
    assert command.line(shell="cmd") == 'set "A=" & set "B=x y" & llama-server'
    assert command.line(shell="pwsh") == "$env:A = $null; $env:B = 'x y'; llama-server"


@support.not_on_windows("there is no sh")
def test_a_posix_shell_changes_the_variables():
    command = ShellCommand(["sh", "-c", 'echo "${A-unset} $B"'], {"A": None, "B": "x y"})
    line = command.line(shell="posix")
    assert subprocess.check_output(f"A=1 {line}", shell=True) == b"unset x y\n"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["python.exe", "llamafit.exe", "PowerShell.exe", "cmd.exe"], "powershell"),
        (["python.exe", "cmd.exe", "pwsh.exe"], "cmd"),
        (["python.exe", "bash.exe"], "posix"),
        (["python.exe", "explorer.exe"], "cmd"),
    ],
)
def test_the_nearest_shell_counts(monkeypatch, names, expected):
    def process(pid=0):
        if pid == len(names):
            raise psutil.NoSuchProcess(pid)
        return SimpleNamespace(ppid=lambda: pid + 1, name=lambda: names[pid])

    fresh = importlib.util.module_from_spec(shell.__spec__)  # a process looks only once
    shell.__spec__.loader.exec_module(fresh)
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "Process", process)
        patch.setattr(sys, "platform", "win32")
        assert fresh.current_shell() == expected


@support.not_on_windows("there may be no bash")
@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_shell_reads_back_the_same_words(ascii_only):
    words = ["a b", "it's", '"$(id)"', "[é]*", "new\nline", "\x1b[31m", "back\\slash", ""]
    line = ShellCommand(["printf", "%s\\0", *words]).line(ascii_only)
    assert line.isprintable() and (line.isascii() or not ascii_only)
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words
