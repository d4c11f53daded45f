"""Saves in the profile what the launches show: a card that holds more than planned, or a failure.

There is no daemon, so this runs whenever llamafit does. What it learns, it learns from the record
of one launch alone, so seeing the same thing twice changes nothing.
"""

import copy
import time
from collections.abc import Mapping, Sequence

from msgspec import structs

from llamafit.hardware.exit_cause import ExitCause, guess_exit_cause
from llamafit.hardware.launch_record import LaunchRecord, Reservation
from llamafit.hardware.measurements import (
    ExtraRoom,
    Figure,
    LoadedProfile,
    Profile,
    driver_bytes_after_excess,
)
from llamafit.hardware.nvidia import read_cards
from llamafit.hardware.reservations import reported_bytes
from llamafit.launch import profile
from llamafit.launch.record import launches, update_record
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.log_file import LoggedEnd, read_logged_end
from llamafit.options import Options
from llamafit.units import GIB, MIB

UsedBytes = Mapping[str, int | None]  # by place

# `check` drives a server to its peak. One that is only looked at may load more kernels later.
_UNSEEN_SHARE = 0.25  # of the excess
_MOST_DRIVER_EXCESS_BYTES = 2 * GIB  # more is no driver's, so other models should not pay for it
_FIRST_GPU_STEP_BYTES = 512 * MIB
_MOST_SHARE = 0.75  # of the memory, that failures may keep free


def learn_and_load_profile(options: Options) -> LoadedProfile:
    """Return the profile with what the launches show. A plan for a pretend machine skips those."""
    if options.pretend:
        return profile.load()
    records = launches()
    running = [record for record in records if record.process()]
    cards = read_cards() if any(record.cards for record in running) else []
    usage = [(record, reported_bytes(record, cards) if record.cards else {}) for record in running]
    return learn(records, usage)


def learn(
    records: Sequence[LaunchRecord], running: Sequence[tuple[LaunchRecord, UsedBytes]]
) -> LoadedProfile:
    """Learn from the running servers' use of memory, and store how the others ended."""
    ended = [
        (record, find_end(record))
        for record in records
        if not (record.end or record.is_trial or record.process())
    ]
    failures = list(ended)
    for record, _ in running:  # a router lives on when one of its models fails
        if record.is_router and (logged := _logged_end(record)):
            failures.append((record, ExitCause(logged)))

    def add_lessons(stored: Profile) -> None:
        for record, used in running:
            if record.can_teach:
                _allow_for_excess(stored, record, used)
        for record, end in failures:
            if record.can_teach:
                _allow_for_failure(stored, record, end)

    loaded = profile.load()
    if not (running or ended):
        return loaded
    learnt = copy.deepcopy(loaded.profile)  # the file is written only if there is something new
    add_lessons(learnt)
    if learnt != loaded.profile:
        saved, warnings = profile.update(add_lessons)
        loaded = LoadedProfile(learnt, tuple(warnings))
        if not saved:  # so the next run finds these ends again
            return loaded
    for record, end in ended:
        update_record(record, end=end)
    return loaded


def find_end(record: LaunchRecord) -> ExitCause:
    """Return how a server ended. Ask before the next start, which writes over its log."""
    logged = _logged_end(record)
    # systemd stops a whole router, and cleanly, when the kernel has killed one of its models.
    if logged and not (logged == "stopped" and record.is_router):
        return ExitCause(logged)
    if record.has_other_boot_id:
        return ExitCause(logged or "restart")
    guessed = guess_exit_cause(record.kill_counts, record.started_at)
    return ExitCause(logged) if logged and guessed.cause not in ("cgroup", "machine") else guessed


def _logged_end(record: LaunchRecord) -> LoggedEnd | None:
    log_file = record.setup.log_file
    return read_logged_end(log_file, record.started_at) if log_file else None


def excess_bytes(card: Reservation, used: UsedBytes) -> int:
    return max((used[card.name] or 0) - card.planned_bytes, 0)


def _allow_for_excess(stored: Profile, record: LaunchRecord, used: UsedBytes) -> None:
    for card in record.cards:
        if not (excess := excess_bytes(card, used)):
            continue
        more_bytes = int(excess * (1 + _UNSEEN_SHARE))
        if card.profile_key and excess <= _MOST_DRIVER_EXCESS_BYTES:
            _raise_driver_figure(stored, card, card.profile_key, more_bytes)
        else:
            _raise_room(stored, record, card, ExtraRoom(more_bytes, "excess", time.time()))


def _raise_driver_figure(stored: Profile, card: Reservation, key: str, more_bytes: int) -> None:
    figures = stored.figures.setdefault(key, {})
    known_bytes = int(figures["driver_bytes"].value) if "driver_bytes" in figures else 0
    size_bytes = driver_bytes_after_excess(card.driver_bytes, more_bytes, card.scratch_bytes)
    if size_bytes <= known_bytes:
        return
    figures["driver_bytes"] = Figure(size_bytes, time.time(), is_from_launch=True)
    # The driver explains that much of earlier failures, which need no room for it any more.
    explained_bytes = size_bytes - max(known_bytes, card.driver_bytes)
    for rooms in stored.rooms.values():
        if room := rooms.get(card.identity):
            left_bytes = max(room.size_bytes - explained_bytes, 0)
            rooms[card.identity] = structs.replace(room, size_bytes=left_bytes)


def _allow_for_failure(stored: Profile, record: LaunchRecord, end: ExitCause) -> None:
    gpus = [each for each in record.reservations if each.name != HOST and each.planned_bytes]
    if end.cause == "vram_error" and gpus:  # a log does not always name the card
        for gpu in gpus:
            _raise_room(stored, record, gpu, ExtraRoom(_next_gpu_room(gpu), "error", time.time()))
    elif end.cause in ("vram_error", "ram_error", "cgroup", "machine"):
        for ram in (each for each in record.reservations if each.name == HOST):
            size_bytes = _next_ram_room(ram, end.limit_bytes)
            room = ExtraRoom(size_bytes, "kill" if end.cause == "machine" else "error", time.time())
            _raise_room(stored, record, ram, room)


def _raise_room(stored: Profile, record: LaunchRecord, place: Reservation, room: ExtraRoom) -> None:
    rooms = stored.rooms.setdefault(record.setup.key, {})
    known = rooms.get(place.identity)
    if not known or room.size_bytes > known.size_bytes or known.has_expired:
        rooms[place.identity] = room


def _next_gpu_room(gpu: Reservation) -> int:
    """Return what to leave free after this failure: twice the room that it had.

    The first step goes on top of what the plan left unused anyway, up to an eighth, or it would
    change nothing. So a card with 24 GiB free, of which 1 was unused, leaves 1.5, 3 and 6 GiB."""
    eighth_bytes = gpu.free_bytes // 8
    unused_bytes = min(gpu.free_bytes - gpu.planned_bytes, eighth_bytes)
    step_bytes = max(gpu.room_bytes, min(_FIRST_GPU_STEP_BYTES, eighth_bytes))
    return min(max(gpu.room_bytes, unused_bytes) + step_bytes, int(gpu.free_bytes * _MOST_SHARE))


def _next_ram_room(ram: Reservation, limit_bytes: int | None) -> int:
    """Return what to leave free, so that the next plan takes an eighth less than the failed one.

    With 12 GiB free and 8 planned, that is 5 GiB. Past half, it grows a sixteenth at a time."""
    free_bytes = ram.free_bytes + ram.room_bytes  # the failed plan had its room taken off
    next_bytes = min(free_bytes - ram.planned_bytes * 7 // 8, free_bytes // 2)
    next_bytes = max(next_bytes, ram.room_bytes + free_bytes // 16)
    most_bytes = int(free_bytes * _MOST_SHARE)
    if limit_bytes and limit_bytes < free_bytes:  # --ram promised more than the cgroup has
        next_bytes = max(next_bytes, free_bytes - limit_bytes * 7 // 8)
        most_bytes = free_bytes - int(limit_bytes * (1 - _MOST_SHARE))
    return min(next_bytes, most_bytes)
