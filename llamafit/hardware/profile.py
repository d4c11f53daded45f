"""The profile: the file in which `tune` and `check` keep what they measured.

Unlike a cache it took minutes to make, so a fault in reading or writing it is always reported.
Everything in it is filed under a description of the hardware, so that a figure is simply not
found once the hardware or its driver has changed.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llamafit import storage
from llamafit.hardware.measurements import is_possible
from llamafit.turn import Turn

FORMAT = 1
MOST_WINNERS = 200

_LOCK_WAIT_S = 30


class Figure(NamedTuple):
    value: float
    measured_at: float  # seconds since 1970


class Winner(NamedTuple):
    """The choices that were fastest for one model, build and hardware."""

    model: str  # for whoever reads the file
    choices: dict[str, str]  # flags of llama-server with their values
    spilled_bytes: int  # of the plan that was timed
    measured_at: float
    turn: Turn = Turn()  # that was asked for


@dataclass
class Profile:
    figures: dict[str, dict[str, Figure]] = field(default_factory=dict)  # by hardware, then name
    winners: dict[str, Winner] = field(default_factory=dict)


class _CorruptError(ValueError):
    pass


class _NewerError(ValueError):
    pass


def location() -> Path | None:
    state = storage.folder("state")
    return state and state / "profile.json"


def load() -> tuple[Profile, list[str]]:
    """The profile, or an empty one and the warning that says why."""
    path = location()
    try:
        return (_read(path) if path else Profile()), []
    except _CorruptError:
        problem = "is corrupt, so it is ignored. `llamafit tune --forget` removes it"
    except _NewerError:
        problem = "is from a newer llamafit, so it is ignored"
    except OSError as error:
        problem = f"cannot be read ({error.strerror}), so it is ignored"
    return Profile(), [f"The profile {path} {problem}."]


class SaveResult(NamedTuple):
    saved: bool
    warnings: list[str]


def update(change: Callable[[Profile], None]) -> SaveResult:
    """Reads, changes and writes under a lock, so that two writers both keep what they learnt."""
    import filelock  # only a writer pays for the import

    path, warnings = location(), list[str]()
    if not path:
        return SaveResult(False, ["Nothing was kept: there is no home folder. Set XDG_STATE_HOME."])
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), _LOCK_WAIT_S):
            try:
                profile = _read(path)
            except _CorruptError:
                aside = path.with_name(f"profile.corrupt-{time.time_ns()}.json")
                path.rename(aside)
                warnings.append(f"The profile was corrupt. It is now {aside}, beside a new one.")
                profile = Profile()
            change(profile)
            _write(path, profile)
    except _NewerError:
        problem = "is from a newer llamafit. Upgrade, or remove it with `llamafit tune --forget`"
    except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
        problem = f"cannot be written ({getattr(error, 'strerror', None) or error})"
    else:
        return SaveResult(True, warnings)
    return SaveResult(False, [*warnings, f"Nothing was kept: the profile {path} {problem}."])


def forget() -> Path | None:
    """The file that was removed, if there was one."""
    path = location()
    if not path or not os.path.lexists(path):
        return None
    path.unlink()
    return path


def _read(path: Path) -> Profile:
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Profile()
    except (ValueError, RecursionError):
        raise _CorruptError from None
    match stored:
        case {"format": int(version)} if version > FORMAT:
            raise _NewerError
        case {"format": 1, "figures": dict(figures), "winners": dict(winners)}:
            return Profile(
                {hardware: _figures(named) for hardware, named in figures.items()},
                {key: _winner(winner) for key, winner in winners.items()},
            )
    raise _CorruptError


def _figures(stored: Any) -> dict[str, Figure]:
    if not isinstance(stored, dict):
        raise _CorruptError
    return {name: _figure(figure) for name, figure in stored.items()}


def _figure(stored: Any) -> Figure:
    match stored:
        case {"value": int(value) | float(value), "measured_at": int(at) | float(at)}:
            if is_possible(value, at):
                return Figure(value, at)
    raise _CorruptError


def _winner(stored: Any) -> Winner:
    match stored:
        case {
            "model": str(model),
            "choices": dict(choices),
            "spilled_bytes": int(spilled_bytes),
            "measured_at": int(at) | float(at),
        }:
            if all(isinstance(v, str) for v in choices.values()):
                return Winner(model, choices, spilled_bytes, at, _turn(stored.get("turn", Turn())))
    raise _CorruptError


def _turn(stored: Any) -> Turn:
    match stored:
        case [int(prompt), int(reply), int(depth), int(users)]:
            return Turn(prompt, reply, depth, users)
    raise _CorruptError


def _write(path: Path, profile: Profile) -> None:
    """A reader, or whoever comes after a crash, sees the old file or the new one."""
    newest = sorted(profile.winners.items(), key=lambda item: item[1].measured_at)[-MOST_WINNERS:]
    stored = {
        "format": FORMAT,
        "figures": {
            hardware: {name: figure._asdict() for name, figure in named.items()}
            for hardware, named in profile.figures.items()
        },
        "winners": {key: winner._asdict() for key, winner in newest},
    }
    partial = path.with_suffix(".partial")  # the lock makes one name enough
    try:
        with partial.open("w", encoding="utf-8") as file:
            json.dump(stored, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
