"""Keeps a record file for each launch.

A new launch reads them for the memory that running servers have reserved, and for what changed
since its model's last start. `status` shows them.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec import structs

from llamafit import storage
from llamafit.hardware.exit_cause import read_kill_counts
from llamafit.hardware.launch_record import LaunchRecord, Reservation, Setup, process_start
from llamafit.hardware.linux import read_boot_id

RECORD_VERSION = 1
# Of the launches that have ended. A service that restarts in a loop cannot push the others out.
_MOST_KEPT, _MOST_KEPT_OF_ONE = 30, 5


def write_record(
    pid: int,
    summary: str,
    flags: list[str],
    reservations: Sequence[Reservation],
    is_router: bool,
    setup: Setup,
    is_trial: bool = False,
) -> LaunchRecord:
    """Write the record, and remove those that are too old for the history."""
    launch = LaunchRecord(
        pid=pid,
        process_start=process_start(psutil.Process(pid)),
        started_at=time.time(),
        summary=summary,
        flags=flags,
        reservations=list(reservations),
        kill_counts=read_kill_counts(),
        is_router=is_router,
        boot_id=read_boot_id(),
        is_trial=is_trial,
        setup=setup,
    )
    for path in _outdated_files():
        with contextlib.suppress(OSError):
            path.unlink()
    if state := storage.folder("state"):
        # A service can have the same PID and start time at each boot.
        boot = storage.digest(launch.boot_id)[:8]
        _write(state / f"launch-{pid}-{launch.process_start:.0f}-{boot}.json", launch)
    return launch


def update_record(launch: LaunchRecord, **changes: Any) -> None:
    """Store these fields in the launch's file."""
    for path, stored in _read_all(f"launch-{launch.pid}-*.json"):
        if stored.started_at == launch.started_at:
            _write(path, structs.replace(stored, **changes))


def launches() -> list[LaunchRecord]:
    """The running servers and the last ones that have ended, the oldest first."""
    return [launch for _, launch in _read_all()]


def _outdated_files() -> Iterator[Path]:
    kept: Counter[str] = Counter()
    for path, launch in reversed(_read_all()):
        if launch.process():
            continue
        is_full = kept.total() >= _MOST_KEPT or kept[launch.setup.key] >= _MOST_KEPT_OF_ONE
        if launch.is_trial or is_full:
            yield path
        else:
            kept[launch.setup.key] += 1


def _write(path: Path, launch: LaunchRecord) -> None:
    storage.write_json(path, {"version": RECORD_VERSION, **msgspec.to_builtins(launch)})


def _read_all(pattern: str = "launch-*.json") -> list[tuple[Path, LaunchRecord]]:
    """The records with their paths, except damaged ones and those from a later release."""
    state, found = storage.folder("state"), []
    with contextlib.suppress(OSError):
        for path in state.glob(pattern) if state else ():
            with contextlib.suppress(ValueError, RecursionError):
                stored = storage.read_json(path)
                launch = msgspec.convert(stored, LaunchRecord)
                if stored.get("version") == RECORD_VERSION:
                    found.append((path, launch))
    return sorted(found, key=lambda entry: entry[1].started_at)
