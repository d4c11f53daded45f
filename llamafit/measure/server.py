"""Runs a server on a private loopback port with a random key, for `check` and `tune`."""

import contextlib
import http.client
import json
import math
import os
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import IO, NamedTuple

from llamafit.llamacpp import process
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.command import Command, argument_for, words_of
from llamafit.llamacpp.log_file import OUT_OF_MEMORY
from llamafit.llamacpp.settings import EXPOSING, SETTINGS, Settings
from llamafit.text import without_credentials
from llamafit.units import MIB

_REPLACED_SETTINGS = (*EXPOSING, Settings.api_key, Settings.connect_code)
# Match any CUDA or ROCm error, since an abort often loses the line that names the error.
_OUT_OF_MEMORY = re.compile(f"{OUT_OF_MEMORY}|(CUDA|ROCm) error", re.IGNORECASE)
_HEALTH_LIMIT_S = 5
_BLOCK_BYTES = MIB
_REPLY_BYTES = 16 * MIB  # only embeddings are longer, and nothing looks at those
_KILLED = -9  # SIGKILL, which the kernel sends when RAM runs out


class ServerDiedError(Exception):
    def __init__(self, why: str, out_of_memory: bool) -> None:
        super().__init__(why)
        self.out_of_memory = out_of_memory


class TrialServer(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    key: str
    log: IO[bytes]

    def wait_until_ready(self, deadline: float = math.inf) -> None:
        """Waits for /health. There is no deadline by default, since a slow disk loads slowly."""
        while self.process.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._request("/health", None, _HEALTH_LIMIT_S)[0] == 200:
                    return
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.05)
        raise self._exit_error()

    def call(self, path: str, body: object, limit_s: float) -> tuple[int, str]:
        """The reply's status and text. Raises TimeoutError if there is none within the limit."""
        if limit_s <= 0:
            raise TimeoutError
        try:
            return self._request(path, body, limit_s)
        except TimeoutError:
            raise
        except (OSError, http.client.HTTPException):
            raise self._exit_error() from None

    def require_no_failed_allocation(self) -> None:
        """Raises if the log shows a failed allocation. A server can survive one and skip work."""
        if line := self._memory_failure():
            raise ServerDiedError(f"An allocation failed: {line}", True)

    def _request(self, path: str, body: object, limit_s: float) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=limit_s)
        with contextlib.closing(connection):
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, data, headers)
            reply = connection.getresponse()
            return reply.status, reply.read(_REPLY_BYTES).decode(errors="replace")

    def _log_lines(self) -> Iterator[str]:
        """What it has printed so far, a line at a time, since there may be gigabytes."""
        size_bytes = self.log.seek(0, os.SEEK_END)
        position = 0
        while position < size_bytes:
            self.log.seek(position)  # each write of the server moves it to the end
            block = self.log.read(_BLOCK_BYTES)
            block = block[: block.rfind(b"\n") + 1] or block
            position += len(block)
            yield from filter(None, map(str.strip, block.decode(errors="replace").splitlines()))

    def _memory_failure(self) -> str | None:
        return next((line[:200] for line in self._log_lines() if _OUT_OF_MEMORY.search(line)), None)

    def _exit_error(self) -> ServerDiedError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        memory, last = self._memory_failure(), "it printed nothing"
        for line in self._log_lines():
            last = line[:200]
            if "error" in line.lower():
                break
        status = self.process.returncode
        how = "stopped answering" if status is None else process.how_it_exited(status)
        why = f"The server {how}: {without_credentials(memory or last)}"
        return ServerDiedError(why, bool(memory) or status == _KILLED)


@contextlib.contextmanager
def start_private_server(
    command: Command,
    build: Capabilities,
    environment: Mapping[str, str],
    more_flags: Iterable[tuple[str, ...]] = (),
) -> Iterator[TrialServer]:
    """Runs the server for the duration of the block. Skips `more_flags` that the build lacks."""
    with socket.socket() as port_finder:
        port_finder.bind(("127.0.0.1", 0))
        port = port_finder.getsockname()[1]
    added = [("--host", "127.0.0.1"), ("--port", str(port)), *more_flags]
    if build.reads_config_file:  # config.ini may have these, and only a flag overrides it
        added += [("--api-prefix", ""), ("--ssl-key-file", ""), ("--ssl-cert-file", "")]
    added_arguments = (argument_for(*words) for words in added if build.has(words[0]))
    private = replace(
        command,
        passed=tuple(
            argument for argument in command.passed if argument.setting not in _REPLACED_SETTINGS
        ),
        unset=(
            *command.unset,
            *(v for row in SETTINGS if row in _REPLACED_SETTINGS for v in row.variables),
        ),
    )
    key = secrets.token_hex(16)  # passed in the environment, which other users cannot read
    environment = private.environment(environment) | {
        "LLAMA_API_KEY": key,
        "LLAMA_ARG_API_KEY": key,
    }
    argv = [*private.argv(secrets=True), *words_of(added_arguments)]
    # The log is an unnamed file. Append mode stops our reads from moving the write position.
    with tempfile.TemporaryFile("a+b") as log, process.child(argv, environment, log) as server:
        yield TrialServer(server, port, key, log)
