"""Waits for servers that are still ending, so that a restart plans for the memory that they free.

llama-server listens before it loads its model, and closes its port before it frees it.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil

from llamafit.hardware.ending import catches_sigterm, has_pending_stop, is_exiting
from llamafit.launch.job import Job
from llamafit.launch.port import server_address
from llamafit.launch.record import launches
from llamafit.llamacpp.build import is_llama_program, is_named_as_server
from llamafit.text import and_list

LIMIT_S = 15  # a router gives its models 10 s to stop
_SILENCE_S = 0.5
_POLL_S = 0.1
_LONGEST_START_S = 30  # from the exec to the open port
_ROUTER_VARIABLE = "LLAMA_SERVER_ROUTER_PORT"  # a router sets it for its models

# Where no logging is set up, as on the command line, a warning is one plain line on stderr.
log = logging.getLogger("llamafit")


def wait_for_ending_servers(job: Job) -> bool:
    """Return once no server is ending, or after LIMIT_S. True if any was ending."""
    if job.only_prints or job.options.pretend or job.options.alone or job.found.described:
        return False
    started, has_waited, has_spoken = time.monotonic(), False, False
    while pids := sorted({*_recorded_servers(), *_other_servers(job)}):
        waited_s = time.monotonic() - started
        server = f"llama-server (PID {and_list(map(str, pids))})"
        if waited_s > LIMIT_S:
            log.warning("%s has not ended, so the plan leaves it its memory.", server)
            break
        if waited_s > _SILENCE_S and not has_spoken:
            log.warning("Waiting up to %d s for %s to end and free its memory.", LIMIT_S, server)
            has_spoken = True
        time.sleep(_POLL_S)
        has_waited = True
    return has_waited


def _recorded_servers() -> Iterator[int]:
    for launch in launches():
        with contextlib.suppress(psutil.Error, OSError):
            process = launch.process(may_be_zombie=True)
            if process and _is_ending(process, time.time() - launch.started_at):
                yield process.pid


def _other_servers(job: Job) -> Iterator[int]:
    """Yield those that no record leads to: a killed router's models, and a server of our port."""
    address = server_address(job)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            name = process.name()
            if not (is_named_as_server(name) or is_llama_program(name)):
                continue
            if is_exiting(process) or _has_lost_its_router(process):
                yield pid
                continue
            if is_llama_program(name) and "serve" not in process.cmdline()[1:2]:
                continue
            port = _given_port(process) or job.build.default_port
            has_our_port = address and address.port == port and _shares_our_network(process)
            if has_our_port and _is_ending(process, time.time() - process.create_time()):
                yield pid


def _is_ending(process: psutil.Process, age_s: float) -> bool:
    if is_exiting(process):
        return True
    if process.status() == psutil.STATUS_ZOMBIE:
        return False
    if has_pending_stop(process):
        return True
    # Behind a wrapper script, or on Windows, the server is a child process.
    family = [process, *process.children(recursive=True)]
    if any(member.pid == os.getpid() for member in family):
        return False
    sockets = [
        entry
        for member in family
        if _ROUTER_VARIABLE not in member.environ()
        for entry in member.net_connections("all")
    ]
    if any(
        entry.status == psutil.CONN_LISTEN or str(entry.laddr).endswith(".sock")
        for entry in sockets
    ):
        return False
    # It may be starting instead. It catches SIGTERM only once it listens, and may download first.
    is_downloading = any(entry.status == psutil.CONN_ESTABLISHED for entry in sockets)
    has_started = catches_sigterm(process) or (age_s > _LONGEST_START_S and not is_downloading)
    return has_started and not _is_served_elsewhere(process)


def _is_served_elsewhere(process: psutil.Process) -> bool:
    """True if another program listens on its port, as for a wrapper around `docker run`."""
    port = _given_port(process)
    with contextlib.suppress(psutil.AccessDenied):  # macOS tells only root
        for entry in psutil.net_connections("tcp") if port else ():
            if entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr[1] == port:
                return True
    return False


def _has_lost_its_router(process: psutil.Process) -> bool:
    if _ROUTER_VARIABLE not in process.environ():
        return False
    parent = process.parent()
    return not parent or parent.name() != process.name()


def _given_port(process: psutil.Process) -> int | None:
    for flag, value in pairwise(process.cmdline()):
        if flag == "--port" and value.isdecimal():
            return int(value)
    return None


def _shares_our_network(process: psutil.Process) -> bool:
    """False for a server in a container, whose sockets cannot be seen from here."""
    return not psutil.LINUX or Path(f"/proc/{process.pid}/ns/net").samefile("/proc/self/ns/net")
