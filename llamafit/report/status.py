"""The screen of `status`: each server, and then the launches that have ended."""

import time
from collections.abc import Iterator, Sequence

from llamafit.hardware.launch_record import Reservation
from llamafit.llamacpp.backends import HOST
from llamafit.report.ends import end_cell, end_text
from llamafit.report.listing import show_by_name
from llamafit.report.page import BAD, GOOD, HEADING, QUIET, Cell, Page, bar, styled, titles
from llamafit.report.table import gib
from llamafit.report.words import changes_text
from llamafit.shell import ShellCommand
from llamafit.status.servers import ModelStatus, ServerStatus, Status
from llamafit.text import and_list, plural
from llamafit.units import format_duration, format_rate

_MOST_EARLIER = 5  # launches, without --details
_MOST_UNLOADED = 8
_BAR_WIDTH = 12
_NOTICEABLE_CHANGE = 0.2  # of a speed

_STATES = {
    "starting": "It is starting.",
    "loading": "It is loading the model.",
    "sleeping": "It is asleep, and the next request wakes it.",
    "busy": "It was too busy to give its figures.",
}


def show_status(page: Page, status: Status, details: bool) -> None:
    if not status.servers:
        page.prose("llamafit has started no server yet. `llamafit serve MODEL` starts one.", 0)
    for index, server in enumerate(status.servers):
        if index:
            page.line()
        _show_server(page, server, _start_before(server, status.history), details)
    earlier = [each for each in reversed(status.history) if each not in status.servers]
    if earlier:
        page.line()
        _show_earlier(page, earlier if details else earlier[:_MOST_EARLIER])


def _start_before(server: ServerStatus, history: Sequence[ServerStatus]) -> ServerStatus | None:
    key = server.record.setup.key
    before = history[: history.index(server)]
    return next((each for each in reversed(before) if key and each.record.setup.key == key), None)


def _show_server(
    page: Page, server: ServerStatus, before: ServerStatus | None, details: bool
) -> None:
    record = server.record
    page.prose(_headline(server), 0, HEADING)
    for sentence in _sentences(server):
        page.prose(sentence, 0)
    if server.is_router and server.is_running:
        _show_models(page, server.models)
    if record.reservations:
        page.line()
        _show_memory(page, server)
    if details and record.flags:
        page.heading("Chosen flags")
        page.command(ShellCommand(record.flags))
    notes = list(_since_the_start_before(server, before))
    if notes or server.findings:
        page.line()
    for note in notes:
        page.prose(note, 0)
    page.warnings(server.findings)


def _title(server: ServerStatus) -> str:
    return server.record.setup.title or server.record.summary


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _headline(server: ServerStatus) -> str:
    record, parts = server.record, [_title(server)]
    if server.address:
        parts[0] += f" at {and_list(server.address.names())}"
    if server.is_running:
        parts.append(f"up {format_duration(max(time.time() - record.started_at, 1))}")
    else:
        parts += ["no longer running", f"started {_date(record.started_at)}"]
    if record.setup.build:
        parts.append(f"build {record.setup.build}")
    if server.is_running:
        parts.append(f"PID {record.pid}")
    return ", ".join(parts)


def _sentences(server: ServerStatus) -> Iterator[str]:
    if server.record.is_trial:
        yield "`llamafit check` or `tune` is running it."
    elif server.state in _STATES:
        yield _STATES[server.state]
    if server.end and (text := end_text(server.end, server.record)):
        yield text
    if server.is_router:
        return
    (model,) = server.models
    if speeds := _speeds(model):
        yield speeds
    if shares := _shares(model):
        yield shares


def _speeds(model: ModelStatus) -> str | None:
    if not model.reading:
        return None
    metrics, recent = model.reading.metrics, model.reading.recent_tps
    replies, prompts = metrics.generation_tps, metrics.prompt_tps
    if not (replies or prompts):
        is_unused = model.is_current and not (metrics.batches or metrics.running_requests)
        return "It has had no request yet." if is_unused else None
    run, are = ("run", "are") if model.is_current else ("ran", "were")
    if replies:
        text = f"Replies {run} at {_rate(replies, model.estimated_generation_tps, is_first=True)}"
        if prompts:
            text += f" and prompts at {_rate(prompts, model.estimated_prompt_tps)}"
    else:
        text = f"Prompts {are} read at {_rate(prompts, model.estimated_prompt_tps, is_first=True)}"
    if not model.is_current:
        text += f", when last seen on {_date(model.reading.read_at)}"
    if replies and recent and abs(recent / replies - 1) > _NOTICEABLE_CHANGE:
        text += f". The latest replies ran at {format_rate(recent, 3)}"
    return f"{text}."


def _rate(measured: float | None, estimated: float | None, is_first: bool = False) -> str:
    """Only the first rate of a sentence has its unit, and says what the brackets hold."""
    if not measured:
        return ""
    text = format_rate(measured, 3) + (" tokens/s" if is_first else "")
    if estimated:
        text += f" ({'estimated: ' if is_first else ''}{format_rate(estimated)})"
    return text


def _shares(model: ModelStatus) -> str:
    if not model.reading:
        return ""
    metrics, sentences = model.reading.metrics, []
    if metrics.reused_share is not None and (not model.planned or model.planned.generates):
        sentences.append(f"{metrics.reused_share:.0%} of the prompts came from the cache.")
    if metrics.accepted_share is not None:
        sentences.append(f"{metrics.accepted_share:.0%} of the drafted tokens were accepted.")
    if model.is_current and metrics.running_requests:
        sentences.append(f"It is working on {plural(int(metrics.running_requests), 'request')}.")
    return " ".join(sentences)


def _show_models(page: Page, models: Sequence[ModelStatus]) -> None:
    rows = [titles("Model", "State", "Reply t/s", "Prompt t/s", "Cached", "Draft")]
    rows += [_model_row(model) for model in models if model.state != "unloaded"]
    page.line()
    if rows[1:]:
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        show_by_name(page, rows, "<<".ljust(len(rows[0]), ">"))
    if any(model.reading and model.state != "unloaded" for model in models):
        page.prose("The estimates are in brackets.", style=QUIET)
    if names := [model.name for model in models if model.state == "unloaded"]:
        if len(names) > _MOST_UNLOADED:
            names[_MOST_UNLOADED - 1 :] = [f"{len(names) - _MOST_UNLOADED + 1} more"]
        page.prose(f"Not loaded: {and_list(names)}.")


def _model_row(model: ModelStatus) -> list[Cell]:
    row: list[Cell] = [model.name, styled(model.state, BAD if model.state == "died" else "")]
    if not model.reading:
        return [*row, "", "", "", ""]
    metrics = model.reading.metrics
    shares = (metrics.reused_share, metrics.accepted_share)
    return [
        *row,
        _rate(metrics.generation_tps, model.estimated_generation_tps),
        _rate(metrics.prompt_tps, model.estimated_prompt_tps),
        *("" if share is None else f"{share:.0%}" for share in shares),
    ]


def _show_memory(page: Page, server: ServerStatus) -> None:
    used, places = server.used_bytes, server.record.reservations
    rows: list[list[Cell]] = [[styled("GiB", QUIET), *titles("Planned peak")]]
    if used is not None:
        rows[0] += titles("In use", "")
    for place in places:
        rows.append([_place_title(place, places), gib(place.planned_bytes)])
        if used is not None and (size := used[place.name]) is None:
            rows[-1] += ["not reported", ""]
        elif used is not None and size is not None:
            style = BAD if size > place.planned_bytes else GOOD
            rows[-1] += [gib(size), bar(size / max(place.planned_bytes, 1), _BAR_WIDTH, style)]
    page.table(rows, "<>")


def _place_title(place: Reservation, places: Sequence[Reservation]) -> str:
    if place.name == HOST:
        return "RAM"
    if place.description and len(places) == 2:  # the only GPU
        return place.description
    return f"{place.name} {place.description}".strip()


def _since_the_start_before(server: ServerStatus, before: ServerStatus | None) -> Iterator[str]:
    changes = list(server.record.setup.changes)
    if before and not server.is_router:
        old, new = (_reply_tps(each) for each in (before, server))
        if old and new and abs(new / old - 1) > _NOTICEABLE_CHANGE:
            changes.append(f"replies ran at {format_rate(old, 3)} tokens/s")
    if changes:
        yield changes_text(changes)


def _reply_tps(server: ServerStatus) -> float | None:
    reading = server.busiest_model.reading
    return reading.metrics.generation_tps if reading else None


def _show_earlier(page: Page, earlier: Sequence[ServerStatus]) -> None:
    rows = [titles("Earlier launches", "Started", "Reply t/s", "End")]
    for server in earlier:
        speed = _rate(_reply_tps(server), None)
        rows.append([_title(server), _date(server.record.started_at), speed, end_cell(server.end)])
    show_by_name(page, rows, "<<><")
