"""Where llama-server will listen, and whether it can."""

import contextlib
import errno
import socket
import sys
from collections.abc import Iterable

from llamafit.core.errors import InputError, LlamafitError

_HIGHEST_PORT = 65535


def require_free(hosts: Iterable[str], port: int) -> None:
    """Binds as the server would, without listening. In doubt the server has the last word."""
    if not 0 <= port <= _HIGHEST_PORT:
        raise InputError(f"--port takes a number up to {_HIGHEST_PORT}, not {port}.")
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


def _user_of(port: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for entry in psutil.net_connections("tcp"):
            listens = entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr[1] == port
            if listens and entry.pid:
                return f" by {psutil.Process(entry.pid).name()} (PID {entry.pid})"
    return ""
