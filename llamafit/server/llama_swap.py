"""A config for llama-swap, after the config-schema.json of github.com/mostlygeek/llama-swap."""

import json
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from llamafit.core.text import printable

MOST_SETS = 200  # llama-swap refuses a matrix of more than 1,000 combinations
_HOST = "127.0.0.1"
_MACRO_START = "${"  # llama-swap replaces ${NAME} and ${env.NAME} anywhere in the file's text
_LOAD_LIMIT_S = 600  # its default of 120 is too short for a large model on a slow disk


def model_id(name: str, others: Collection[str]) -> str:
    """The model's name, or the nearest one that stays text and that no other model has."""
    safe = "".join(c if c.isprintable() else "_" for c in name).replace(_MACRO_START, "$_{")
    while safe in others:
        safe += "_"
    return safe


def can_hold(word: str) -> bool:
    """llama-swap drops comments and joins lines before it looks at quotes."""
    return word.isprintable() and _MACRO_START not in word


def render_config(
    commands: Mapping[str, Sequence[Sequence[str]]],
    sets: Sequence[Sequence[str]],
    comments: Iterable[str] = (),
) -> str:
    """`commands` has, by `model_id`, the program and then each flag with its values."""
    lines = [f"# {printable(comment).replace(_MACRO_START, '$_{')}" for comment in comments]
    lines += [f"healthCheckTimeout: {_LOAD_LIMIT_S}", "", "models:"]
    for name, groups in commands.items():
        lines += [f"  {_quoted(name)}:", f"    proxy: http://{_HOST}:${{PORT}}", "    cmd: |"]
        lines += [f"      {_command_line(words)}" for words in groups if words]
        lines += [f"      --host {_HOST} --port ${{PORT}}"]
    if sets:  # with none, llama-swap's default is right: one model at a time
        lines += ["", "routing:", "  router:", "    use: matrix", "    settings:", "      matrix:"]
        lines += [f"        {line}" for line in _matrix(list(commands), sets)]
    return "\n".join(lines) + "\n"


def _matrix(names: Sequence[str], sets: Sequence[Sequence[str]]) -> list[str]:
    """The expressions use short names, since a model's own may hold `&`, `|` or a bracket."""
    shared = [name for name in names if any(name in members for members in sets)]
    short = {name: f"m{number}" for number, name in enumerate(shared, start=1)}
    lines = ["vars:", *(f"  {short[name]}: {_quoted(name)}" for name in shared), "sets:"]
    for number, members in enumerate(sets, start=1):
        expression = " & ".join(short[name] for name in shared if name in members)
        lines.append(f"  set{number}: {_quoted(expression)}")
    return lines


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string


def _command_line(words: Sequence[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    line = subprocess.list2cmdline(words)
    return f'{line}""' if line.endswith("\\") else line
