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
from llamafit.llamacpp.log_file import read_logged_end
from llamafit.units import GIB, MIB

UsedBytes = Mapping[str, int | None]  # by place

# `check` drives a server to its peak. One that is only looked at may load more kernels later.
_UNSEEN_SHARE = 0.25  # of the excess
_MOST_DRIVER_EXCESS_BYTES = 2 * GIB  # more is no driver's, so other models should not pay for it
_FIRST_GPU_STEP_BYTES = 512 * MIB


def learn_and_load_profile() -> LoadedProfile:
    """Look at the launches, and return the profile with what they show."""
    records = launches()
    running = [record for record in records if record.cards and record.process()]
    cards = read_cards() if running else []
    return learn(records, [(record, reported_bytes(record, cards)) for record in running])


def learn(
    records: Sequence[LaunchRecord], running: Sequence[tuple[LaunchRecord, UsedBytes]]
) -> LoadedProfile:
    """Learn from the running servers' use of memory, and store how the others ended."""
    ended = [
        (record, find_end(record))
        for record in records
        if not (record.end or record.is_trial or record.process())
    ]

    def add_lessons(stored: Profile) -> None:
        for record, used in running:
            if not record.is_trial:
                _allow_for_excess(stored, record, used)
        for record, end in ended:
            _allow_for_failure(stored, record, end)

    loaded = profile.load()
    learnt = copy.deepcopy(loaded.profile) if running or ended else loaded.profile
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
    log_file = record.setup.log_file
    logged = read_logged_end(log_file, record.started_at) if log_file else None
    # systemd stops a whole router, and cleanly, when the kernel has killed one of its models.
    if logged and not (logged == "stopped" and record.is_router):
        return ExitCause(logged)
    if record.has_other_boot_id:
        return ExitCause(logged or "restart")
    guessed = guess_exit_cause(record.kill_counts, record.started_at)
    return ExitCause(logged) if logged and guessed.cause not in ("cgroup", "machine") else guessed


def excess_bytes(card: Reservation, used: UsedBytes) -> int:
    return max((used[card.name] or 0) - card.planned_bytes, 0)


def _allow_for_excess(stored: Profile, record: LaunchRecord, used: UsedBytes) -> None:
    for card in record.cards:
        if not (excess := excess_bytes(card, used)):
            continue
        more_bytes = int(excess * (1 + _UNSEEN_SHARE))
        if card.profile_key and excess <= _MOST_DRIVER_EXCESS_BYTES:
            _raise_driver_figure(stored, card, card.profile_key, more_bytes)
        elif record.setup.key:
            room = _room_of(stored, record)
            if more_bytes > room.sizes.get(card.identity, 0):
                sizes = room.sizes | {card.identity: more_bytes}
                room = structs.replace(room, sizes=sizes, learnt_at=time.time())
                stored.rooms[record.setup.key] = room


def _raise_driver_figure(stored: Profile, card: Reservation, key: str, more_bytes: int) -> None:
    figures = stored.figures.setdefault(key, {})
    known_bytes = int(figures["driver_bytes"].value) if "driver_bytes" in figures else 0
    size_bytes = driver_bytes_after_excess(card.driver_bytes, more_bytes, card.scratch_bytes)
    if size_bytes <= known_bytes:
        return
    figures["driver_bytes"] = Figure(size_bytes, time.time())
    # The driver explains that much of earlier failures, which need no room for it any more.
    explained_bytes = size_bytes - max(known_bytes, card.driver_bytes)
    for room in stored.rooms.values():
        if card.identity in room.sizes:
            room.sizes[card.identity] = max(room.sizes[card.identity] - explained_bytes, 0)


def _room_of(stored: Profile, record: LaunchRecord) -> ExtraRoom:
    return stored.rooms.get(record.setup.key) or ExtraRoom(record.setup.title, {}, 0)


def _allow_for_failure(stored: Profile, record: LaunchRecord, end: ExitCause) -> None:
    room = _room_of(stored, record)
    if not record.setup.key or record.started_at <= (room.failed_at or 0):
        return  # it has no plan, or its failure is counted already
    gpus = [each for each in record.reservations if each.name != HOST and each.planned_bytes]
    if end.cause == "vram_error" and gpus:  # a log does not always name the card
        short = gpus
    elif end.cause in ("vram_error", "ram_error", "cgroup", "machine"):
        short = [each for each in record.reservations if each.name == HOST]
    else:
        return
    sizes = dict(room.sizes)
    for place in short:
        room_bytes = sizes.get(place.identity, 0)
        if place.name == HOST:
            sizes[HOST] = _next_ram_room(place, room_bytes, end.limit_bytes)
        else:
            sizes[place.identity] = _next_gpu_room(place, room_bytes)
    stored.rooms[record.setup.key] = ExtraRoom(room.model, sizes, time.time(), record.started_at)


def _next_gpu_room(gpu: Reservation, room_bytes: int) -> int:
    """Return what to leave free after a failure with `room_bytes`, which doubles each time.

    The first step goes on top of what the plan left unused anyway, up to an eighth, or it would
    change nothing. So a card with 24 GiB free, of which 1 was unused, leaves 1.5, 3 and 6 GiB."""
    eighth_bytes = gpu.free_bytes // 8
    unused_bytes = min(gpu.free_bytes - gpu.planned_bytes, eighth_bytes)
    step_bytes = max(room_bytes, min(_FIRST_GPU_STEP_BYTES, eighth_bytes))
    return _within_bounds(max(room_bytes, unused_bytes) + step_bytes, room_bytes, gpu.free_bytes)


def _next_ram_room(ram: Reservation, room_bytes: int, limit_bytes: int | None) -> int:
    """Return what to leave free, so that the next plan takes an eighth less than the failed one.

    With 12 GiB free and 8 planned, that is 5 GiB. Beyond half, it grows by a sixteenth at a time."""
    free_bytes = ram.free_bytes + room_bytes  # the failed plan had its room taken off
    least_bytes = room_bytes + free_bytes // 16
    next_bytes = max(min(free_bytes - ram.planned_bytes * 7 // 8, free_bytes // 2), least_bytes)
    next_bytes = _within_bounds(next_bytes, room_bytes, free_bytes)
    if limit_bytes and limit_bytes < free_bytes:  # --ram promised more than the cgroup has
        return max(next_bytes, free_bytes - limit_bytes * 7 // 8)
    return next_bytes


def _within_bounds(next_bytes: int, room_bytes: int, free_bytes: int) -> int:
    """A room never shrinks by a failure, and leaves the model a quarter of the memory."""
    return max(min(next_bytes, free_bytes * 3 // 4), room_bytes)
