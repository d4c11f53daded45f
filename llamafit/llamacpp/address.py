"""Checks that llama-server's address is free, and finds where a running server listens."""

import contextlib
import errno
import os
import socket
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import psutil

from llamafit.errors import LlamafitError

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    hosts: Sequence[str]  # a name, an IP address or a UNIX socket each
    port: int  # 0 for any free one
    has_tls: bool = False
    prefix: str = ""

    def url(self, host: str) -> str:
        name = f"[{host}]" if ":" in host else host
        return f"{'https' if self.has_tls else 'http'}://{name}:{self.port}{self.prefix}"

    def names(self) -> list[str]:
        """Return a URL for each host, or the path of its UNIX socket."""
        return [host if host.endswith(".sock") else self.url(host) for host in self.hosts]


def reachable_host(host: str) -> str:
    """Return the host to connect to, since a client cannot open "every address"."""
    return _LOOPBACK_FOR.get(host, host)


def require_free(hosts: Iterable[str], port: int) -> None:
    """Raises if the server could not bind this port. Unclear failures are left to the server."""
    for host in hosts:
        failure = None if host.endswith(".sock") else _bind_failure(host, port)
        if failure == errno.EADDRINUSE:
            raise LlamafitError(
                f"port {port} of {host} is in use{_describe_port_owner(port)}. "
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
                if sys.platform != "win32":  # on Windows this would allow binding a port in use
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(address)
        except OSError as error:
            failures.append(error.errno)
        else:
            return None
    return errno.EADDRINUSE if errno.EADDRINUSE in failures else next(iter(failures), None)


def _describe_port_owner(port: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        for entry in psutil.net_connections("tcp"):
            listens = entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr[1] == port
            if listens and entry.pid:
                return f" by {psutil.Process(entry.pid).name()} (PID {entry.pid})"
    return ""


def address_of(pid: int) -> Address | None:
    """Where a running server listens. Asks the system, since --port 0 means any free port."""
    with contextlib.suppress(psutil.Error, OSError):
        server = psutil.Process(pid)
        # Behind a wrapper script, or on Windows, the server is a child process. Take the first
        # process that listens, so that a router's child servers are not reported.
        for process in (server, *server.children(recursive=True)):
            if found := _listening_address(process):
                return found
    return None


def _listening_address(process: psutil.Process) -> Address | None:
    words, variables = process.cmdline(), process.environ()
    has_tls = "--ssl-key-file" in words or "LLAMA_ARG_SSL_KEY_FILE" in variables
    prefix = variables.get("LLAMA_ARG_API_PREFIX", "")
    for flag, value in pairwise(words):
        if flag == "--api-prefix":
            prefix = value
    hosts, port = set(), 0
    for entry in process.net_connections("all"):
        address: Any = entry.laddr  # a path for a UNIX socket
        if isinstance(address, str) and address.endswith(".sock"):
            hosts.add(os.path.join(process.cwd(), address))
        elif entry.status == psutil.CONN_LISTEN and port in (0, address.port):
            hosts.add(address.ip)
            port = address.port
    return Address(sorted(hosts), port, has_tls, prefix) if hosts else None
