"""What differs between a POSIX shell, cmd and PowerShell: quoting, ~ and wildcards."""

import contextlib
import glob
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

import psutil

from llamafit.text import SECRET, printable

Shell = Literal["posix", "cmd", "powershell", "pwsh"]  # the last two are PowerShell 5 and 7

_SHELLS: dict[str, Shell] = {
    "cmd.exe": "cmd",
    "powershell.exe": "powershell",
    "powershell_ise.exe": "powershell",
    "pwsh.exe": "pwsh",
    "bash.exe": "posix",  # Git Bash, MSYS2 and Cygwin
    "sh.exe": "posix",
    "zsh.exe": "posix",
}
_MOST_LAUNCHERS = 8  # between the shell and Python: those of pip, of a venv, of uv
# Neither Windows shell reads anything into such a word. PowerShell would cut -a.b at its dot.
_PLAIN_ON_WINDOWS = re.compile(r"--?\w[\w-]*|[\w./\\][\w./\\:=+-]*")
_SPECIAL_IN_CMD = re.compile(r'[()^"<>&|]')
_SPECIAL_IN_POWERSHELL_STRING = re.compile('[$`"“”„]')
_POWERSHELL_SINGLE_QUOTE = re.compile("['‘’‚‛]")


class ShellCommand(NamedTuple):
    words: Sequence[str]
    variables: Mapping[str, str | None] = {}  # to set for it, or with None to unset

    @property
    def argv(self) -> list[str]:
        """For a program to run. Windows has no `env`, so there it lacks the variables."""
        return list(self.words) if sys.platform == "win32" else self._under_env()

    def line(self, ascii_only: bool = False, shell: Shell | None = None) -> str:
        """For a person to paste."""
        match shell or current_shell():
            case "cmd":
                return _cmd_line(self)
            case "powershell":
                return _powershell_line(self, is_old=True)
            case "pwsh":
                return _powershell_line(self, is_old=False)
        return " ".join(_posix_word(word, ascii_only) for word in self._under_env())

    def _under_env(self) -> list[str]:
        changes = [
            w for name, value in self.variables.items() if value is None for w in ("-u", name)
        ]
        changes += [
            f"{name}={value}" for name, value in self.variables.items() if value is not None
        ]
        return ["env", *changes, *self.words] if changes else list(self.words)


def without_variables(names: Iterable[str], words: Sequence[str]) -> ShellCommand:
    return ShellCommand(words, dict.fromkeys(names))


def current_shell() -> Shell:
    return _windows_shell() if sys.platform == "win32" else "posix"


@cache
def _windows_shell() -> Shell:
    """The nearest among the processes that started this one."""
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process()
        for _ in range(_MOST_LAUNCHERS):
            process = psutil.Process(process.ppid())
            if shell := _SHELLS.get(process.name().lower()):
                return shell
    return "cmd"


def _posix_word(word: str, ascii_only: bool) -> str:
    if word == SECRET:
        return word  # unquoted, so that a shell refuses the line until it is filled in
    if word.isprintable() and (word.isascii() or not ascii_only):
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"


def _in_double_quotes(word: str) -> str:
    """As a Windows program reads its arguments. The space makes list2cmdline add the quotes."""
    return '"' + subprocess.list2cmdline([f" {word}"])[2:]


def _needs_no_quotes(word: str) -> bool:
    return word == SECRET or bool(_PLAIN_ON_WINDOWS.fullmatch(word))


def _cmd_line(command: ShellCommand) -> str:
    parts = [f'set "{name}={printable(value or "")}"' for name, value in command.variables.items()]
    words = [_cmd_word(printable(word)) for word in command.words]
    if words and re.search("[=+/]", words[0]) and not words[0].startswith('"'):
        words[0] = f'"{words[0]}"'  # cmd would end the program's name at such a character
    return " & ".join([*parts, " ".join(words)])


def _cmd_word(word: str) -> str:
    if _needs_no_quotes(word):
        return word
    # cmd expands %NAME% inside quotes too, but not where the name itself is quoted.
    quoted = "%".join(part and _in_double_quotes(part) for part in word.split("%")) or '""'
    if '"' in word:  # cmd takes \" for the end of the quotes, so carets have to do their work
        return _SPECIAL_IN_CMD.sub(r"^\g<0>", quoted)
    return quoted


def _powershell_line(command: ShellCommand, is_old: bool) -> str:
    words, variables = [printable(word) for word in command.words], dict(command.variables)
    garbled = [i for i, word in enumerate(words) if is_old and _is_garbled_by_powershell(word)]
    count = min(garbled, default=len(words))
    typed = [_powershell_word(word) for word in words[:count]]
    if typed and typed[0] != words[0]:
        typed.insert(0, "&")  # or else a quoted program is only a string
    if rest := " ".join(map(_raw_word, words[count:])):
        # After --%, PowerShell only expands %NAME% and looks for the end of the command.
        if re.search("[|%]|&&", rest):
            variables["REST_OF_LINE"], rest = rest, "%REST_OF_LINE%"
        typed += ["--%", rest]
    parts = [
        f"$env:{name} = {'$null' if value is None else _in_single_quotes(printable(value))}"
        for name, value in variables.items()
    ]
    return "; ".join([*parts, " ".join(typed)])


def _is_garbled_by_powershell(word: str) -> bool:
    """On its way to a program, in the version that Windows comes with."""
    return '"' in word or not word or (" " in word and word.endswith("\\"))


def _powershell_word(word: str) -> str:
    if _needs_no_quotes(word):
        return word
    return _in_single_quotes(word) if _SPECIAL_IN_POWERSHELL_STRING.search(word) else f'"{word}"'


def _in_single_quotes(word: str) -> str:
    return "'" + _POWERSHELL_SINGLE_QUOTE.sub(r"\g<0>\g<0>", word) + "'"


def _raw_word(word: str) -> str:
    return word if _needs_no_quotes(word) else _in_double_quotes(word)


def expand_home(word: str) -> str:
    return os.path.expanduser(word) if re.match(r"~($|[/\\])", word) else word


def expand_wildcards(word: str) -> list[str]:
    """The paths that a POSIX shell would make of this word, unless it names a file as it is."""
    if "\0" in word or os.path.lexists(word):
        return [word]
    path = expand_home(word)
    if not re.search(r"[*?]", path):
        return [path]
    # Only * and ? are wildcards on Windows, and folders often have brackets in their names.
    return sorted(glob.glob(path.replace("[", "[[]"))) or [path]
