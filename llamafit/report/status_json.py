"""The JSON of `status`, and of the servers in a bare `explain`. docs/json.md has each field."""

import ipaddress
import os
import platform
import re
from pathlib import Path

from llamafit.hardware.launch_record import Reservation
from llamafit.llamacpp.address import Address
from llamafit.report.as_json import JsonObject
from llamafit.report.ends import end_text
from llamafit.status.servers import ModelStatus, ServerStatus, Status
from llamafit.version import __version__

_FLAGS_WITH_PATHS = ("--models-preset", "--models-dir", "-md")
_REMOTE_ADDRESS = re.compile(r"(?<=RPC)\[[^\]]*\]")  # older builds name a device RPC[host:port]


def server_object(server: ServerStatus) -> JsonObject:
    """Return the fields that need no answer from the server."""
    record = server.record
    return {
        "pid": record.pid,
        "running": server.is_running,
        "addresses": server.address.names() if server.address else [],
        "ended": server.end and end_text(server.end, record),
        "started_at": record.started_at,
        "summary": record.summary,
        "flags": record.flags,
        "pools": [_pool(server, place) for place in record.reservations],
    }


def _pool(server: ServerStatus, place: Reservation) -> JsonObject:
    versions = (card.driver_version for card in server.cards if card.uuid == place.identity)
    return {
        "name": place.name,
        "planned": place.planned_bytes,
        "used": server.used_bytes[place.name] if server.used_bytes else None,
        "description": place.description,
        "driver_version": next(versions, None),
        "available": place.free_bytes,
        "at_start": place.start_bytes,
    }


def status_object(status: Status) -> JsonObject:
    """People attach this to bug reports, so it has nothing private."""
    return {
        "servers": [_public_server(server) for server in status.servers],
        "history": [_public_server(server) for server in status.history],
        "version": __version__,
        "system": f"{platform.system()} {platform.machine()}",
    }


def _public_server(server: ServerStatus) -> JsonObject:
    record, fields = server.record, server_object(server)
    for pool in fields["pools"]:
        pool["name"] = _REMOTE_ADDRESS.sub("", pool["name"])
    return fields | {
        "addresses": _public_address(server.address).names() if server.address else [],
        "flags": _public_flags(record.flags),
        "state": server.state,
        "end": server.end and server.end.cause,
        "build": record.setup.build or None,
        "gpus": list(record.setup.gpus),
        **_speeds(server.busiest_model),
        "models": [_model(model) for model in server.models] if server.is_router else [],
        "changes": [_REMOTE_ADDRESS.sub("", text) for text in record.setup.changes],
        "warnings": [_REMOTE_ADDRESS.sub("", text) for text in server.findings],
    }


def _public_address(address: Address) -> Address:
    hosts, home = [], os.path.expanduser("~")
    for host in address.hosts:
        if Path(host).is_relative_to(home):  # a UNIX socket
            hosts.append(f"~/{os.path.relpath(host, home)}")
        elif not host.endswith(".sock") and ipaddress.ip_address(host).is_global:
            hosts.append("<address>")
        else:
            hosts.append(host)
    return address._replace(hosts=hosts)


def _public_flags(flags: list[str]) -> list[str]:
    words: list[str] = []
    for word in flags:
        is_path = word and words and words[-1] in _FLAGS_WITH_PATHS
        words.append("<path>" if is_path else _REMOTE_ADDRESS.sub("", word))
    return words


def _model(model: ModelStatus) -> JsonObject:
    return {
        "name": model.name,
        "state": model.state,
        "exit_code": model.exit_code,
        **_speeds(model),
    }


def _speeds(model: ModelStatus) -> JsonObject:
    reading = model.reading
    metrics = reading and reading.metrics
    now = metrics if model.is_current else None
    return {
        "measured": {
            "prompt_tps": metrics and metrics.prompt_tps,
            "generation_tps": metrics and metrics.generation_tps,
            "recent_generation_tps": reading and reading.recent_tps,
            "reused": metrics and metrics.reused_share,
            "accepted": metrics and metrics.accepted_share,
            "longest_request": metrics and int(metrics.longest_tokens),
            "requests_running": now and int(now.running_requests),
            "requests_waiting": now and int(now.waiting_requests),
            "measured_at": reading and reading.read_at,
        },
        "estimated": {
            "prompt_tps": model.estimated_prompt_tps,
            "generation_tps": model.estimated_generation_tps,
        },
    }
