"""llama.cpp's config.ini: where it is, its global settings, and which line a server stumbles on."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from llamafit.errors import InputError
from llamafit.llamacpp import presets
from llamafit.llamacpp.presets import IniLine
from llamafit.llamacpp.secrets import takes_secret
from llamafit.llamacpp.settings import BY_FLAG, FLAG_BY_INI_KEY

_NAME = Path("llama.cpp", "config.ini")
_USER_FOLDER = "APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME"
_RETYPE = "That has a character outside ASCII, such as a no-break space. Type it again."


def config_files(environment: Mapping[str, str]) -> list[Path]:
    """The system's file, then the user's."""
    if sys.platform == "win32":
        folders = [environment.get("PROGRAMDATA"), environment.get("APPDATA")]
    else:
        folders = ["/etc", environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]
    return [Path(folder, _NAME) for folder in folders if folder]


def global_lines(path: Path) -> Iterator[tuple[int, IniLine]]:
    """The settings that are in no model's section, with their line numbers."""
    for number, line in _numbered_lines(path):
        if line.key and line.section.strip() in (presets.ALL_MODELS, presets.UNNAMED):
            yield number, line


def _numbered_lines(path: Path) -> list[tuple[int, IniLine]]:
    try:
        return list(enumerate(presets.read_ini(path), start=1))
    except OSError:
        return []


def require_sound_config(
    log: str, environment: Mapping[str, str], starts: Callable[[Mapping[str, str]], bool]
) -> None:
    """For a server that failed with this log: raises InputError if a config.ini is the cause.

    `starts` says whether the server gets through its arguments in an environment."""
    files = [path for path in config_files(environment) if os.path.isfile(path)]
    if not files or starts(environment):
        return
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:  # a full disk
        (trial := Path(folder, _NAME)).parent.mkdir()

        def starts_with(line: IniLine | None) -> bool:
            text = f"[*]\n{line.key} = {line.value}\n" if line else ""
            trial.write_text(text, sys.getfilesystemencoding(), "surrogateescape")
            return starts({**environment, _USER_FOLDER: folder})

        if starts_with(None):  # with the user's file out of the way
            path, fault = files[-1], _find_fault(files[-1], starts_with)
        elif str(files[0]) in log:  # the system's file cannot be hidden, so only looks can tell
            path, fault = files[0], _find_fault(files[0], _is_ascii)
        else:
            return
        raise InputError(f"llama-server cannot start with {path}: {fault}")


def _find_fault(path: Path, is_sound: Callable[[IniLine], bool]) -> str:
    """Quotes no value, since the file may hold a key."""
    if path.read_bytes().startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return "line 1 begins with a byte order mark. Save the file as UTF-8 without one."
    for number, line in _numbered_lines(path):
        if not line.is_valid:
            return (
                f"line {number} is neither `[name]` nor `key = value`. Type it again, with no "
                "indent, no dashes before the key and no no-break space."
            )
    for number, line in global_lines(path):
        if not _is_secret(line.key) and not is_sound(line):
            advice = "See its --help." if _is_ascii(line) else _RETYPE
            return f"it refuses the value of `{line.key}` in line {number}. {advice}"
    return "see what `llama-server --version` says of it, or move it away."


def _is_ascii(line: IniLine) -> bool:
    return line.value.isascii()


def _is_secret(key: str) -> bool:
    flag = FLAG_BY_INI_KEY.get(key)
    return BY_FLAG[flag].secret if flag else takes_secret(f"--{key}")
