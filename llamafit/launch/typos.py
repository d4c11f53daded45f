"""Rejects a mistyped flag, and suggests the one that was meant."""

from collections.abc import Iterator
from functools import cache
from importlib import resources

from llamafit.errors import InputError
from llamafit.llamacpp import process
from llamafit.llamacpp.build import ANSWER_LIMIT_S, Server
from llamafit.llamacpp.command_line import SplitLine
from llamafit.llamacpp.secrets import masked
from llamafit.llamacpp.settings import BY_FLAG
from llamafit.options import OPTIONS
from llamafit.text import nearest

# Other programs' names for these flags, which are too different to find by spelling.
_IN_OTHER_PROGRAMS = {
    "--context": "--ctx-size",
    "--context-size": "--ctx-size",
    "--context-length": "--ctx-size",
    "--n-ctx": "--ctx-size",
    "--num-ctx": "--ctx-size",
    "--max-model-len": "--ctx-size",
    "--num-gpu": "--n-gpu-layers",
    "--flash-attention": "--flash-attn",
    "--gpus": "--gpu",
    "--key": "--api-key",
    "--token": "--hf-token",
}


def require_known_flags(line: SplitLine, server: Server | None) -> None:
    """Raises InputError for a likely typo. Other unknown flags pass: the server may be a fork."""
    for name, *_ in line.server:
        if len(name.split()) > 1:
            raise InputError(
                f"'{masked(name)}' is one word. Give the flag and its value as two words, "
                "with no quotes around both."
            )
        if _is_known(name, server) or not (meant := _intended_flag(name, server)):
            continue
        if server and _refuses(server, name):
            raise InputError(
                f"{masked(name)} is no flag of this llama-server. Did you mean {meant}?"
            )
        # Forks have their own short flags, and any short flag resembles a known one.
        if not server and (name.startswith("--") or name.lstrip("-") == meant.lstrip("-")):
            raise InputError(
                f"{masked(name)} is no flag that llamafit knows. Did you mean {meant}? "
                "If your llama-server has it, add --force."
            )


def _is_known(name: str, server: Server | None) -> bool:
    """True if this is a flag of llamafit, of this build or of any other known build."""
    if name in BY_FLAG or (server and name in server.capabilities.arities):
        return True
    return name in usual_names() or any(name == option.name for option in OPTIONS)


def _intended_flag(name: str, server: Server | None) -> str | None:
    return _IN_OTHER_PROGRAMS.get(name) or nearest(name, _likeliest_first(server))


def _likeliest_first(server: Server | None) -> Iterator[str]:
    listed = server.capabilities.arities if server else BY_FLAG.keys() | usual_names()
    yield from (name for name in BY_FLAG if name in listed)
    yield from (option.name for option in OPTIONS)
    yield from sorted(listed, key=len)


@cache
def usual_names() -> frozenset[str]:
    """The flags of the known builds, from flag_names.txt."""
    text = resources.files("llamafit.llamacpp").joinpath("flag_names.txt").read_text("utf-8")
    return frozenset(" ".join(text.splitlines()[1:]).split())  # the first line is a comment


def _refuses(server: Server, name: str) -> bool:
    """True if the build rejects this flag. If it accepts it unlisted, --version makes it exit."""
    argv = [*server.program, name, "--version", "--version", "--version"]
    return f"invalid argument: {name}" in process.run(argv, server.environment, ANSWER_LIMIT_S).text
