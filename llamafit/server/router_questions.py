"""What only the build can tell about a router that it would be."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from llamafit.server import process
from llamafit.server.build import ANSWER_LIMIT_S, Server

_START_LIMIT_S = 10.0
_CACHED_MODEL = re.compile(r"^ *\d+\. (\S+/\S+)$", re.MULTILINE)
_REFUSED_FLAG = re.compile(r'error while handling argument "(-[\w-]+)"')


def cached_models(server: Server, cache_folder: str | None) -> list[str]:
    """The names under which the router lists its cache. `cache_folder` is LLAMA_CACHE."""
    if not server.capabilities.has("--cache-list"):
        return []
    environment = dict(server.environment)
    if cache_folder:
        environment["LLAMA_CACHE"] = cache_folder
    output = process.run([*server.program, "--cache-list"], environment, ANSWER_LIMIT_S)
    return _CACHED_MODEL.findall(output.text)


def refused_flag(server: Server, words: Sequence[str]) -> str | None:
    """The server reads its flags in order, so a last --version ends it once it has read them."""
    argv = [*server.program, *words, "--version"]
    refusal = _REFUSED_FLAG.search(process.run(argv, server.environment, ANSWER_LIMIT_S).text)
    return refusal[1] if refusal else None


def refuses_key(server: Server, key: str) -> bool:
    """The help does not list the keys that only presets have, so a router is tried on this one."""
    with tempfile.TemporaryDirectory() as folder:
        preset = Path(folder, "preset.ini")
        preset.write_text(f"[model]\n{key} = 0\n")
        argv = [
            *server.program,
            "--models-preset",
            str(preset),
            "--host",
            "127.0.0.1",
            "--port",
            "0",
        ]
        output = process.run(
            argv, server.environment, _START_LIMIT_S, lambda line: "listening" in line
        )
    return f"option '{key}' not recognized" in output.text
