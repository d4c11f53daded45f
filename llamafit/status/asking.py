"""Asks the running servers for their state and their speeds, and keeps those in their records.

Only an address at which the system shows one of our processes is asked. A router's models are
asked through the router, so that its key protects them.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from itertools import pairwise
from typing import TypeVar

import psutil

from llamafit.hardware.exit_cause import KillCounts, recount_kills
from llamafit.hardware.launch_record import LaunchRecord, Reading
from llamafit.launch.record import update_record
from llamafit.llamacpp.metrics import Metrics
from llamafit.llamacpp.monitoring import Client
from llamafit.status.servers import ModelStatus, ServerStatus

T = TypeVar("T")

_RECENT_TOKENS = 200  # of replies, for a speed that can be trusted


def ask_servers(statuses: Sequence[ServerStatus], keys: Sequence[str], limit_s: float) -> None:
    """Fill in each status. All are asked at once, so a hung one holds up no other."""

    def ask(status: ServerStatus) -> None:
        if status.address and not status.record.is_trial:  # that has a key of its own
            _ask_server(status, Client(status.address, keys, limit_s))

    _for_each_at_once(ask, statuses)


def _for_each_at_once(function: Callable[[T], None], items: Sequence[T]) -> None:
    with ThreadPoolExecutor(len(items) or 1) as pool:
        list(pool.map(function, items))


def _ask_server(status: ServerStatus, client: Client) -> None:
    record = status.record
    kill_counts = recount_kills(record.kill_counts)
    code, properties = client.properties()
    status.refuses_us = code == HTTPStatus.UNAUTHORIZED
    status.is_router |= properties.role == "router"
    if code is None:
        status.state = "unresponsive"
    elif code == HTTPStatus.SERVICE_UNAVAILABLE:
        status.state = "loading"
    elif properties.is_sleeping:
        status.state = "sleeping"

    if status.is_router:
        _ask_router(status, client)
    else:
        (model,) = status.models
        model.state = status.state
        if code == HTTPStatus.OK:
            _ask_metrics(record, model, record.pid, client)
        status.state = model.state
    if status.refuses_us:
        for model in status.models:
            model.reading = None
    _update_its_record(status, kill_counts)


def _update_its_record(status: ServerStatus, kill_counts: KillCounts) -> None:
    """Keep the new speeds. Keep `kill_counts` too if none of those kills can have been its own."""
    record = status.record
    readings = {m.name: m.reading for m in status.models if m.reading and m.is_current}
    may_hide_a_death = status.state == "unresponsive" or (status.is_router and status.refuses_us)
    if may_hide_a_death or any(model.state == "died" for model in status.models):
        kill_counts = record.kill_counts
    if readings or kill_counts != record.kill_counts:
        update_record(record, readings=record.readings | readings, kill_counts=kill_counts)


def _ask_router(status: ServerStatus, client: Client) -> None:
    record = status.record
    listed = client.router_models() if status.state == "running" else None
    children = _pids_of_models(record)
    known = {model.name: model for model in status.models if model.planned}
    if listed is None:  # the system still shows which models have a process
        status.models = [known.get(name) or ModelStatus(name, "") for name in known | children]
        for model in status.models:
            model.state = "running" if model.name in children else "unloaded"
        return
    status.models = []
    for entry in listed:
        model = known.get(entry.id) or ModelStatus(
            entry.id, "", None, record.readings.get(entry.id)
        )
        model.state = "running" if entry.status.value == "loaded" else entry.status.value
        # Build 9222 still lists a model as loaded when its process is gone.
        if entry.status.failed or (model.state == "running" and entry.id not in children):
            model.state, model.exit_code = "died", entry.status.exit_code
        status.models.append(model)

    def ask(model: ModelStatus) -> None:
        _ask_metrics(record, model, children[model.name], client, is_behind_router=True)

    loaded = [model for model in status.models if model.state in ("running", "sleeping")]
    _for_each_at_once(ask, [model for model in loaded if model.name in children])


def _pids_of_models(record: LaunchRecord) -> dict[str, int]:
    """Return the PID of each of a router's models. The router gives each its name as an alias."""
    found = {}
    for pid in record.pids() - {record.pid}:
        with contextlib.suppress(psutil.Error):
            for flag, value in pairwise(psutil.Process(pid).cmdline()):
                if flag == "--alias":
                    found[value] = pid
    return found


def _ask_metrics(
    record: LaunchRecord,
    model: ModelStatus,
    pid: int,
    client: Client,
    is_behind_router: bool = False,
) -> None:
    if not record.setup.may_ask_metrics:
        return
    code, metrics = client.metrics(model.name if is_behind_router else None)
    if code is None:  # older builds answer only between two batches
        model.state = "busy"
    if metrics:
        model.reading, model.is_current = next_reading(model.reading, pid, metrics), True


def next_reading(last: Reading | None, pid: int, metrics: Metrics) -> Reading:
    """Return the reading with the speed of the latest replies, which a long average would hide.

    If 90,000 tokens had taken 3,000 s at the last look, and now 90,600 have taken 3,060, the
    average is still 30 a second, but the latest ran at 10."""
    if not last or not last.counted or last.pid != pid:
        return Reading(pid, metrics, time.time(), None, counted=metrics)
    tokens = metrics.reply_tokens - last.counted.reply_tokens
    seconds = metrics.reply_seconds - last.counted.reply_seconds
    if tokens >= _RECENT_TOKENS and seconds > 0:
        return Reading(pid, metrics, time.time(), tokens / seconds, counted=metrics)
    counted = last.counted if tokens >= 0 else metrics
    return Reading(pid, metrics, time.time(), last.recent_tps, counted)
