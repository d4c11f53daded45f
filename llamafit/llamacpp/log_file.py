"""Tells from the end of a --log-file how llama-server ended. No text of the log is kept."""

import os
import re
from pathlib import Path
from typing import Literal

from llamafit.units import KIB

OUT_OF_MEMORY = r"out ?of ?(?:device|host)? ?memory|(?:failed|unable) to allocate|bad_alloc"

_LAST_BYTES, _LAST_LINES = 64 * KIB, 20
_JSON_START = re.compile(r'\{"type":"log",.*?"msg":"')  # with --log-jsonl
# The server quotes what people wrote, and paths, so only the part before a quote is its own.
_QUOTE = re.compile("[\"']")
_IN_RAM = re.compile(r"bad_alloc|cpu|host|pinned", re.IGNORECASE)
_HAS_LOADED = re.compile(r"model loaded")
_ROUTERS_MODEL = re.compile(r"\[\s*\d+\] ")  # a router puts the port before each model's line

LoggedEnd = Literal["vram_error", "ram_error", "load_error", "stopped"]


def read_logged_end(path: str, started_at: float) -> LoggedEnd | None:
    """Return what the log's last lines say. None if nothing, or if the log is from before."""
    lines = _last_lines(Path(path), started_at)
    failures = []
    for line in lines:
        if re.search(OUT_OF_MEMORY, line, re.IGNORECASE):
            failures.append(line)
        elif _HAS_LOADED.search(line):  # it got by, as without pipeline parallelism
            failures.clear()
    if failures:
        return "ram_error" if any(map(_IN_RAM.search, failures)) else "vram_error"
    own = "\n".join(line for line in lines if not _ROUTERS_MODEL.search(line))
    if "model loading error" in own:
        return "load_error"
    return "stopped" if "cleaning up before exit" in own else None


def _last_lines(path: Path, started_at: float) -> list[str]:
    try:
        # Some file systems keep whole seconds. To open a pipe or a terminal would wait.
        if not path.is_file() or path.stat().st_mtime < int(started_at):
            return []
        with path.open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
            lines = file.read().decode(errors="replace").split("\n")
    except (OSError, ValueError):
        return []
    if start:
        del lines[0]  # its start is cut off, and with it any quote
    lines = [_QUOTE.split(_JSON_START.sub("", line, 1))[0] for line in lines if line.strip()]
    return lines[-_LAST_LINES:]
