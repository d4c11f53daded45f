"""Finds the user's llama-server, skipping links to llamafit, and reads its help and devices."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

from llamafit import storage
from llamafit.errors import DoesNotFitError, InputError, ServerError
from llamafit.llamacpp import process
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.config_file import require_sound_config
from llamafit.llamacpp.help_text import build_name, build_number, parse_help
from llamafit.llamacpp.install import how_to_get
from llamafit.llamacpp.libraries import find_libraries

SERVER_NAME = "llama-server"
# Set when llamafit queries a server, to detect a wrapper script that starts llamafit again.
_QUERY_VARIABLE = "_LLAMAFIT_ASKS"

ANSWER_LIMIT_S = 30.0  # Metal compiles its kernels on the first run
_PROGRAMS = (SERVER_NAME, "llama")

_WINDOWS_ENDINGS = (".exe", ".bat", ".cmd")


class UnknownForkError(ServerError):
    """A llama-server whose --help has another form, as ik_llama.cpp's has. It gets no plan."""

    def __init__(self, path: str) -> None:
        self.program = _program(path)
        self.why = f"{path} is a fork that llamafit cannot read, such as ik_llama.cpp"
        super().__init__(f"{self.why}. `llamafit serve` starts it with no plan.")


@dataclass(frozen=True)
class Server:
    """An installed llama-server, or the `llama` program of the official installer."""

    path: str
    stamp: object  # changes when the program or any of its libraries does
    capabilities: Capabilities
    # For queries and probes. It omits the server's settings, which may name a port or a download.
    environment: Mapping[str, str] = field(repr=False)
    speed_stamp: object = field(default=None, kw_only=True)  # the part that `tune` depends on
    version: str = field(default="", kw_only=True)  # as people name the build

    @property
    def program(self) -> tuple[str, ...]:
        """The start of its command line."""
        return _program(self.path)

    def list_devices(self, rpc: str | None, variables: Mapping[str, str]) -> str:
        """The output of --list-devices. Newer builds log each device's kind only with -v."""
        if not self.capabilities.has("--device"):
            return ""
        remote = ["--rpc", rpc] if rpc else []
        return _query(self.path, {**self.environment, **variables}, "-v", *remote, "--list-devices")

    def accepts(self, words: Sequence[str]) -> bool:
        """Whether its parser takes these arguments. A final --version exits after parsing."""
        return _parses(self.path, self.environment, words)

    def log_backends(self, unset: str = "") -> str:
        """The backends' start-up log. --device loads them; --version exits before a GPU opens."""
        argv = [*self.program, "-v", "--device", "CUDA0", "--version"]
        environment = {name: value for name, value in self.environment.items() if name != unset}
        return process.run(argv, environment, ANSWER_LIMIT_S).text


def find_server(given: str | None, environment: Mapping[str, str]) -> str | None:
    """The path of the server that --server names, or else of the first on PATH."""
    on_path = path_folders(environment)
    if not given:
        return _find_in(on_path)
    path = os.path.expanduser(given if os.path.exists(given) else given.removesuffix(" serve"))
    if os.path.isdir(path):
        found = _find_in([path]) or next(programs_named(SERVER_NAME, [path]), None)
    else:
        folder, name = os.path.split(path)
        found = next(programs_named(name, [folder] if folder else on_path), None)
    if found and is_llamafit(found):
        return _find_in(on_path)
    if not found:
        problem = "is not an executable llama-server" if os.path.exists(path) else "does not exist"
        raise ServerError(f"--server: {given} {problem}. {how_to_get()}")
    return found


def _find_in(folders: Sequence[str]) -> str | None:
    """The first server in these folders that is not a link to llamafit."""
    found = (path for name in _PROGRAMS for path in programs_named(name, folders))
    return next((path for path in found if not is_llamafit(path)), None)


def path_folders(environment: Mapping[str, str]) -> list[str]:
    """The folders of PATH. On Windows the current folder comes last, since cmd searches it too."""
    folders = environment.get("PATH", os.defpath).split(os.pathsep)
    if sys.platform == "win32":
        return [*(folder.strip('"') for folder in folders if folder), os.curdir]
    return folders


def programs_named(name: str, folders: Iterable[str]) -> Iterator[str]:
    """The executables with this name. Paths are absolute, since a config is used elsewhere."""
    endings: tuple[str, ...] = ("",)
    if sys.platform == "win32" and not name.lower().endswith(_WINDOWS_ENDINGS):
        endings = _WINDOWS_ENDINGS
    for folder in folders:
        for ending in endings:
            path = os.path.join(folder, name + ending)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                yield str(Path(path).absolute())


def read_server(path: str, environment: Mapping[str, str]) -> Server:
    """Reads the build's capabilities from its --help and --version, which are cached."""
    environment = {k: value for k, value in environment.items() if not k.startswith("LLAMA_")}
    environment[_QUERY_VARIABLE] = "1"
    speed_stamp = _speed_stamp(path, environment)
    stamp = speed_stamp, [storage.file_stamp(file) for file in find_libraries(path, environment)]
    text = storage.read_cache("version and help", stamp)
    if text is None:
        text = _help(path, environment)
        text = f"{_version(path, environment)}\n{text}"
        storage.write_cache(text, "version and help", stamp)
    capabilities = parse_help(text, build_number(text))
    version = build_name(text)
    return Server(path, stamp, capabilities, environment, speed_stamp=speed_stamp, version=version)


def _help(path: str, environment: Mapping[str, str]) -> str:
    output = process.run([*_program(path), "--help"], environment, ANSWER_LIMIT_S)
    is_usual = "--ctx-size" in parse_help(output.text).arities
    if output.status == 0 and is_usual:
        return output.text
    if "--ctx-size" in output.text and "--port" in output.text and output.status in (0, 1):
        raise UnknownForkError(path)
    if output.status != 0:
        _raise_failure(path, environment, ["--help"], output)
    raise ServerError(f"{path} does not answer --help as llama-server does. {how_to_get()}")


def _parses(path: str, environment: Mapping[str, str], words: Sequence[str] = ()) -> bool:
    argv = [*_program(path), *words, "--version"]
    return process.run(argv, environment, ANSWER_LIMIT_S).status == 0


def _version(path: str, environment: Mapping[str, str]) -> str:
    """The version lines, or an empty string. The help text alone is enough for planning."""
    output = process.run([*_program(path), "--version"], environment, ANSWER_LIMIT_S)
    lines = output.text.splitlines()
    return "\n".join(line for line in lines if line.startswith(("version", "built")))


def _speed_stamp(path: str, environment: Mapping[str, str]) -> object:
    """Return a value that changes when the program, libllama or ggml does.

    The profile's keys are made with it, so a change to its form loses what `tune` saved."""
    binary = Path(path).resolve()
    files = [binary]
    for folder in (binary.parent, binary.parent.parent / "lib", binary.parent.parent / "lib64"):
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(folder))
            files += [
                folder / n for n in names if n.removeprefix("lib").startswith(("llama.", "ggml"))
            ]
    version = None
    with contextlib.suppress(OSError), binary.open("rb") as file:
        if file.read(2) == b"#!" or binary.suffix in (".bat", ".cmd"):
            # A wrapper script stays the same while the build behind it changes.
            version = _version(path, environment)
    return [storage.file_stamp(file) for file in files], version


def _query(path: str, environment: Mapping[str, str], *arguments: str) -> str:
    """Runs the server with these arguments, and returns its output. Raises if it fails."""
    output = process.run([*_program(path), *arguments], environment, ANSWER_LIMIT_S)
    if output.status != 0:
        _raise_failure(path, environment, arguments, output)
    return output.text


def _raise_failure(
    path: str, environment: Mapping[str, str], arguments: Sequence[str], output: process.Output
) -> NoReturn:
    command = f"`{' '.join([*_program(path), *arguments])}`"
    require_sound_config(output.text, environment, partial(_parses, path))
    if unreached := re.search(r"Failed to connect to (\S+)", output.text):
        raise InputError(
            f"--rpc: no ggml-rpc-server of this build's version answers at {unreached[1]}. "
            "Start it, or take it out of --rpc."
        )
    if output.status == process.DLL_NOT_FOUND:
        raise process.lacks_dll(path)
    if "GGML_CUDA_MAX_DEVICES" in output.text:
        raise ServerError(
            f"{command} aborts, since this machine has more cards than the build can open. "
            "Name at most 16 of them in CUDA_VISIBLE_DEVICES."
        )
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
    return process.how_it_exited(output.status)


def _program(path: str) -> tuple[str, ...]:
    return (path, "serve") if is_llama_program(path) else (path,)


def is_llama_program(path: str) -> bool:
    """Whether this is the `llama` program, which runs the server as `llama serve`."""
    return Path(path).stem.lower() == "llama"


def is_named_as_server(program: str) -> bool:
    return Path(program).stem.lower() == SERVER_NAME


def is_llamafit(path: str) -> bool:
    """Whether this is a link to llamafit, or a copy of it that is running now."""
    real = Path(path).resolve()
    if real.stem.lower() == "llamafit":
        return True
    running = Path(sys.argv[0] if sys.argv else "").resolve()
    return (real.parent, real.stem) == (running.parent, running.stem)


def refuse_to_be_asked(environment: Mapping[str, str]) -> None:
    """Raises if llamafit itself is being queried as the server, which would recurse forever."""
    if environment.get(_QUERY_VARIABLE):
        raise ServerError("this is llamafit again, and not the real llama-server")
