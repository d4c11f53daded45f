"""llamafit's own small files. A folder that is missing, full or read-only is never an error."""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from llamafit import __version__

_CACHE_FILES = 512
_LOCK_WAIT_S = 120


def folder(kind: Literal["cache", "state"]) -> Path | None:
    base = os.environ.get(f"XDG_{kind.upper()}_HOME", "")
    if os.path.isabs(base):
        return Path(base, "llamafit")
    if sys.platform == "win32" and (base := os.environ.get("LOCALAPPDATA", "")):
        return Path(base, "llamafit", kind)
    home = os.path.expanduser("~")
    if not os.path.isabs(home):
        return None
    if sys.platform == "darwin":
        below = "Library/Caches" if kind == "cache" else "Library/Application Support"
    else:
        below = ".cache" if kind == "cache" else ".local/state"
    return Path(home, below, "llamafit")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def write_json(path: Path, value: object) -> None:
    """A reader sees the old file or the new one, never half of either."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_text(json.dumps(value))
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def recall(*key: object) -> str | None:
    """The text that `remember` stored under this key, if it is still whole."""
    path = _cache_file(key)
    match path and read_json(path):
        case {"text": str(text), "digest": digest} if digest == _digest(text):
            return text
    return None


def remember(text: str, *key: object) -> None:
    if path := _cache_file(key):
        write_json(path, {"text": text, "digest": _digest(text)})
        with contextlib.suppress(OSError):
            for old in sorted(path.parent.glob("*.json"), key=os.path.getmtime)[:-_CACHE_FILES]:
                old.unlink()


def file_stamp(path: str | Path) -> tuple[object, ...]:
    """Changes when the file does, which makes it a cache key."""
    try:
        stat = os.stat(path)
    except OSError:
        return (str(path),)
    return os.path.realpath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _cache_file(key: object) -> Path | None:
    cache = folder("cache")
    return cache and cache / f"{_digest((__version__, key))}.json"


@contextlib.contextmanager
def launch_lock() -> Iterator[None]:
    """Make launches plan one at a time, so that two cannot promise the same memory."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if state := folder("state"):
                state.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = stack.enter_context((state / "launch.lock").open("ab")).fileno()
                deadline = time.monotonic() + _LOCK_WAIT_S
                while not _try_lock(descriptor) and time.monotonic() < deadline:
                    time.sleep(0.02)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
