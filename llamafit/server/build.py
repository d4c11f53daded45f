"""Finds the user's llama-server and asks it about itself."""

import contextlib
import os
import shutil
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llamafit.core import store
from llamafit.core.capabilities import Capabilities
from llamafit.core.errors import DoesNotFitError, ServerError
from llamafit.server import process
from llamafit.server.help_text import parse_help

ANSWER_LIMIT_S = 30.0  # Metal compiles its kernels on the first run
HOW_TO_GET = (
    "Install llama.cpp (`brew install llama.cpp`, `winget install llama.cpp`, "
    "`conda install -c conda-forge llama.cpp`, or github.com/ggml-org/llama.cpp/releases), "
    "or name the binary with --server."
)


@dataclass(frozen=True)
class Server:
    """An installed llama-server."""

    path: str
    stamp: object  # changes when the build does
    capabilities: Capabilities
    # For questions and probes. It lacks the server's settings, which may name a port or a download.
    environment: Mapping[str, str] = field(repr=False)

    def list_devices(self, rpc: str | None) -> str:
        if not self.capabilities.has("--device"):
            return ""
        remote = ["--rpc", rpc] if rpc else []
        return _ask(self.path, self.environment, *remote, "--list-devices")


def find_server(given: str | None, environment: Mapping[str, str]) -> str | None:
    if not given:
        return shutil.which("llama-server", path=environment.get("PATH"))
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        found = shutil.which("llama-server", path=path)
    else:
        found = shutil.which(path, path=environment.get("PATH"))
    if not found:
        problem = "is not an executable llama-server" if os.path.exists(path) else "does not exist"
        raise ServerError(f"--server: {given} {problem}. {HOW_TO_GET}")
    return found


def read_server(path: str, environment: Mapping[str, str]) -> Server:
    environment = {k: value for k, value in environment.items() if not k.startswith("LLAMA_")}
    stamp = _stamp(path, environment)
    remembered = store.recall("help", stamp)
    text = remembered or _ask(path, environment, "--help")
    capabilities = parse_help(text)
    if "--ctx-size" not in capabilities.arities:
        raise ServerError(f"{path} does not answer --help as llama-server does. {HOW_TO_GET}")
    if not remembered:
        store.remember(text, "help", stamp)
    return Server(path, stamp, capabilities, environment)


def _stamp(path: str, environment: Mapping[str, str]) -> object:
    binary = Path(path).resolve()
    files = [binary]
    with contextlib.suppress(OSError):
        for folder in (binary.parent, binary.parent.parent / "lib"):
            names = sorted(os.listdir(folder))
            files += [
                folder / n for n in names if n.removeprefix("lib").startswith(("llama.", "ggml"))
            ]
    version = None
    with contextlib.suppress(OSError), binary.open("rb") as file:
        if file.read(2) == b"#!" or binary.suffix in (".bat", ".cmd"):
            # A wrapper script stays the same while the build behind it changes.
            lines = _ask(path, environment, "--version").splitlines()
            version = [line for line in lines if line.startswith(("version", "built"))]
    return [store.file_stamp(file) for file in files], version


def _ask(path: str, environment: Mapping[str, str], *arguments: str) -> str:
    output = process.run([path, *arguments], environment, ANSWER_LIMIT_S)
    if output.status == 0:
        return output.text
    command = f"`{path} {' '.join(arguments)}`"
    if "out of memory" in output.text:
        raise DoesNotFitError(
            f"a GPU is so full that {command} cannot even open it. Stop what is using the card, "
            "or hide the card with CUDA_VISIBLE_DEVICES (empty hides them all)."
        )
    last = next((line.strip() for line in reversed(output.text.splitlines()) if line.strip()), "")
    raise ServerError(
        f"{command} {how_it_ended(output)}{': ' if last else ''}{last[:300].rstrip('.')}. "
        "Repair or reinstall llama.cpp, or name another build with --server."
    )


def how_it_ended(output: process.Output) -> str:
    if output.status is None:
        return "did not answer in time" if output.timed_out else "did not finish"
    if output.status < 0:
        return f"crashed ({signal.strsignal(-output.status)})"
    return f"exited with status {output.status}"
