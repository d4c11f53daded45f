"""Runs a plan's server on a private port, through its workload, and stops it."""

import contextlib
import http.client
import json
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import IO, NamedTuple

from llamafit.core.text import without_credentials
from llamafit.launch.check import workload
from llamafit.planner.plan import Plan
from llamafit.server import process
from llamafit.server.command import Command, argument_for, words_of
from llamafit.server.flags import FLAGS

_PRIVATE = ("exposure", "api_key", "connect_code")
# An abort often loses the line that says which CUDA error it was.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfDeviceMemory|failed to allocate|bad_alloc|(CUDA|ROCm) error", re.I
)
_KILLED = -9  # as the kernel ends a process when RAM runs out


class ServerDiedError(Exception):
    def __init__(self, why: str, out_of_memory: bool) -> None:
        super().__init__(why)
        self.out_of_memory = out_of_memory


class TrialServer(NamedTuple):
    server: subprocess.Popen[bytes]
    port: int
    key: str
    log: IO[bytes]

    def wait_until_ready(self) -> None:
        """Loading takes as long as the disk does, so only the server's end stops the wait."""
        while self.server.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._call("/health", None)[0] == 200:
                    return
            time.sleep(0.05)
        raise self._died()

    def work(self, plan: Plan, advance: Callable[[str, float], None]) -> list[str]:
        """Reports each stage and the share that is done. Returns what the server refused."""
        total, done, refused = sum(step.work for step in workload.steps(plan)), 0, {}
        for step in workload.steps(plan):
            advance(step.stage, done / total)
            try:
                status, reply = self._call(step.path, step.body)
            except (OSError, http.client.HTTPException):
                raise self._died() from None
            if status != 200:
                refused[step.stage] = f"{step.stage} got HTTP {status}: {reply[:160]}"
            done += step.work
        if line := self._memory_failure():
            raise ServerDiedError(f"An allocation failed: {line}", True)
        return list(refused.values())

    def _call(self, path: str, body: object) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, data, headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")

    def _lines(self) -> list[str]:
        self.log.seek(0)
        return [line.decode(errors="replace").strip() for line in self.log if line.strip()]

    def _memory_failure(self) -> str | None:
        return next((line[:200] for line in self._lines() if _OUT_OF_MEMORY.search(line)), None)

    def _died(self) -> ServerDiedError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.server.wait(5)
        lines, memory = self._lines(), self._memory_failure()
        errors = [line for line in lines if "error" in line.lower()]
        last = memory or next(iter(errors or lines[-1:]), "it printed nothing")[:200]
        why = f"The server ended with status {self.server.returncode}: {without_credentials(last)}"
        return ServerDiedError(why, bool(memory) or self.server.returncode == _KILLED)


@contextlib.contextmanager
def started(plan: Plan, command: Command, environment: Mapping[str, str]) -> Iterator[TrialServer]:
    with socket.socket() as finder:
        finder.bind(("127.0.0.1", 0))
        port = finder.getsockname()[1]
    added = [("--host", "127.0.0.1"), ("--port", str(port)), *workload.SERVER_FLAGS]
    if not plan.inputs.model.traits.cache:
        added.append(("--embeddings",))
    ours = (argument_for(*words) for words in added if plan.inputs.build.has(words[0]))
    private = replace(
        command,
        passed=tuple(argument for argument in command.passed if argument.key not in _PRIVATE),
        unset=(*command.unset, *(v for f in FLAGS if f.key in _PRIVATE for v in f.variables)),
    )
    key = secrets.token_hex(16)  # in the environment, where other users cannot read it
    environment = private.environment(environment) | {
        "LLAMA_API_KEY": key,
        "LLAMA_ARG_API_KEY": key,
    }
    argv = [*private.argv(secrets=True), *words_of(ours)]
    # The log has no name, and appending keeps our reads from moving the server's writes.
    with tempfile.TemporaryFile("a+b") as log, process.child(argv, environment, log) as server:
        yield TrialServer(server, port, key, log)
