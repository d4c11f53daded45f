"""Starts llama-server, either as a child that cannot outlive llamafit, or in llamafit's place."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, NoReturn

from llamafit.errors import ServerError
from llamafit.units import MIB

_OUTPUT_LINES, _OUTPUT_BYTES = 200_000, 32 * MIB  # a probe prints a few MiB

# Windows ends a process with these statuses, and prints nothing.
DLL_NOT_FOUND = 0xC0000135
_WINDOWS_FAILURES = {
    DLL_NOT_FOUND: "lacks a DLL",
    0xC0000139: "found a DLL of another version",
    0xC000007B: "found a damaged DLL, or one for another processor",
    0xC000001D: "uses an instruction that this CPU lacks",
    0xC0000005: "crashed",
}
_NO_ERROR_DIALOGS = 0x0001  # SEM_FAILCRITICALERRORS


class Output(NamedTuple):
    text: str  # stdout and stderr together
    status: int | None  # None if it was stopped
    timed_out: bool


def run(
    argv: Sequence[str],
    environment: Mapping[str, str],
    limit_s: float,
    stop_at: Callable[[str], bool] = lambda line: False,
) -> Output:
    """Collects a command's output until it exits, `stop_at` is true of a line, or time is up."""
    lines: list[str] = []
    finished, stopped = threading.Event(), threading.Event()

    def collect(stream: IO[bytes]) -> None:
        size_bytes = 0
        with stream:
            while not stopped.is_set() and (raw := stream.readline(1 << 16)):
                lines.append(raw.decode(errors="replace").rstrip())
                size_bytes += len(raw)
                if stop_at(lines[-1]) or len(lines) > _OUTPUT_LINES or size_bytes > _OUTPUT_BYTES:
                    stopped.set()
        finished.set()

    with child(argv, environment, subprocess.PIPE) as process:
        threading.Thread(target=collect, args=(process.stdout,), daemon=True).start()
        in_time, status = finished.wait(limit_s), None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(2 if in_time and not stopped.is_set() else 0)
    return Output("\n".join(lines), status, not in_time and status is None)


@contextlib.contextmanager
def child(
    argv: Sequence[str], environment: Mapping[str, str], output: int | IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a process. It and its children are killed when the block ends, or if llamafit dies."""
    with contextlib.ExitStack() as stack:
        group = None if sys.platform == "win32" else stack.enter_context(_guarded_group())
        if sys.platform == "win32":  # a missing DLL would open a dialog, and wait for a click
            _kernel32().SetErrorMode(_NO_ERROR_DIALOGS)
        try:
            process = subprocess.Popen(
                argv,
                env={**environment, "GGML_NO_BACKTRACE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=group,
            )
        except OSError as error:
            raise _cannot_run(argv[0], error) from None
        stack.callback(process.wait)
        stack.callback(process.kill)
        if sys.platform == "win32":
            stack.enter_context(_kill_on_close_job(process.pid))
        yield process


@contextlib.contextmanager
def _guarded_group() -> Iterator[int]:
    """A process group whose leader, a shell, kills the group when llamafit's pipe to it closes."""
    script = ["/bin/sh", "-c", "read line; kill -9 0"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        script, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={}, process_group=0
    ) as guard:
        yield guard.pid


def _kernel32() -> Any:
    return vars(ctypes)["WinDLL"]("kernel32")


@contextlib.contextmanager
def _kill_on_close_job(pid: int) -> Iterator[None]:
    """Puts the process in a Windows job object, which kills it when the last handle closes."""
    kernel = _kernel32()
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    limits = (ctypes.c_uint32 * 36)()  # a 64-bit JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    limits[4] = 0x2000  # LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    process = ctypes.c_void_p(kernel.OpenProcess(0x0101, False, pid))  # SET_QUOTA | TERMINATE
    kernel.AssignProcessToJobObject(job, process)
    kernel.CloseHandle(process)
    try:
        yield
    finally:
        kernel.CloseHandle(job)


def become(argv: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the server, which keeps its PID, signals and exit status."""
    try:
        if sys.platform == "win32":  # exec on Windows would return to the shell at once
            process = subprocess.Popen(argv, env=environment)
            # The console also sends Ctrl-C and Ctrl-Break to the server. Ignore them here, or the
            # job object would kill the server before it has shut down.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGBREAK, signal.SIG_IGN)
            with _kill_on_close_job(process.pid):
                status = process.wait()
            if status == DLL_NOT_FOUND:
                raise lacks_dll(argv[0])
            sys.exit(ctypes.c_int32(status).value)  # Python turns a larger number into -1
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(argv[0], list(argv), environment)
    except OSError as error:
        raise _cannot_run(argv[0], error) from None


def how_it_exited(status: int) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    if status in _WINDOWS_FAILURES:
        return f"{_WINDOWS_FAILURES[status]} (status 0x{status:08X})"
    return f"exited with status {status}"


def lacks_dll(path: str) -> ServerError:
    return ServerError(
        f"{path} {how_it_exited(DLL_NOT_FOUND)}. Keep all files of llama.cpp's zip in one folder, "
        "for CUDA with those of its cudart zip, and install Microsoft's Visual C++ Redistributable."
    )


def _cannot_run(path: str, error: OSError) -> ServerError:
    return ServerError(
        f"cannot run {path}: {error.strerror}. Name a llama-server for this machine with --server."
    )
