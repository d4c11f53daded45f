"""Where llama-server will listen, and whether it can."""

import contextlib
import errno
import socket
import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import psutil

from llamafit.errors import LlamafitError


def require_free(hosts: Iterable[str], port: int) -> None:
    """Binds as the server would, without listening. In doubt the server has the last word."""
    for host in hosts:
        failure = None if host.endswith(".sock") else _bind_failure(host, port)
        if failure == errno.EADDRINUSE:
            raise LlamafitError(
                f"port {port} of {host} is in use{_user_of(port)}. "
                "Stop that program, or choose another port with --port."
            )
        if failure == errno.EADDRNOTAVAIL:
            raise LlamafitError(
                f"--host {host} is not an address of this machine. Use one that is, or "
                "127.0.0.1 for this machine only, or 0.0.0.0 for all of its networks."
            )


def _bind_failure(host: str, port: int) -> int | None:
    """The error number, if no address of the host can be bound."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    failures = []
    for family, kind, protocol, _, address in addresses:
        try:
            with socket.socket(family, kind, protocol) as trial:
                if sys.platform != "win32":  # there it would take a port that is in use
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(address)
        except OSError as error:
            failures.append(error.errno)
        else:
            return None
    return errno.EADDRINUSE if errno.EADDRINUSE in failures else next(iter(failures), None)


def addresses_of(pid: int) -> tuple[str, ...]:
    """Where a running server listens. The system is asked, since --port 0 is any port."""
    with contextlib.suppress(psutil.Error, OSError):
        server = psutil.Process(pid)
        # Behind a wrapper script, or on Windows, the server is a child. A router's are not it.
        for process in (server, *server.children(recursive=True)):
            if found := _listening(process):
                return found
    return ()


def _listening(process: psutil.Process) -> tuple[str, ...]:
    words, variables = process.cmdline(), process.environ()
    has_tls = "--ssl-key-file" in words or "LLAMA_ARG_SSL_KEY_FILE" in variables
    prefix = variables.get("LLAMA_ARG_API_PREFIX", "")
    for flag, value in pairwise(words):
        if flag == "--api-prefix":
            prefix = value
    found = set()
    for entry in process.net_connections("all"):
        address: Any = entry.laddr  # a path for a UNIX socket
        if isinstance(address, str) and address.endswith(".sock"):
            found.add(address)
        elif entry.status == psutil.CONN_LISTEN:
            host = f"[{address.ip}]" if ":" in address.ip else address.ip
            found.add(f"{'https' if has_tls else 'http'}://{host}:{address.port}{prefix}")
    return tuple(sorted(found))


def _user_of(port: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        for entry in psutil.net_connections("tcp"):
            listens = entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr[1] == port
            if listens and entry.pid:
                return f" by {psutil.Process(entry.pid).name()} (PID {entry.pid})"
    return ""
