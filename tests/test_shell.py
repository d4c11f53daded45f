"""Printed commands. tests/lab/windows/check.py pastes such lines into cmd itself."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from llamafit import shell
from llamafit.shell import ShellCommand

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
    line = command._replace(words=["sh", "-c", 'echo "${A-unset} $B"']).line(shell="posix")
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

    with monkeypatch.context() as patch:
        patch.setattr(psutil, "Process", process)
        patch.setattr(sys, "platform", "win32")
        patch.setattr(shell, "_windows_shell", shell._windows_shell.__wrapped__)
        assert shell.current_shell() == expected
