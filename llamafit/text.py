"""Text for a terminal: safe to print, in the plural, or the nearest to a typo."""

import locale
import os
import re
import sys
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import TextIO

SECRET = "<secret>"
_URL = re.compile(r"\b((?:https?|socks\w*)://)(?:[^/@\s]*@)?([^?#\s]*)\S*")
_UNDECODED = re.compile("[\udc80-\udcff]+")

_LEAST_LIKENESS = 0.8  # of difflib's ratio: one slip in five letters
_SHORTEST_ABBREVIATION = 3


def printable(text: str) -> str:
    """Show escape codes, line breaks and undecodable bytes as backslash sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in from_os_text(text))


def from_os_text(text: str) -> str:
    """Read as UTF-8 the bytes of a path or an argument that an ASCII locale left undecoded."""
    escape = "surrogateescape"
    return _UNDECODED.sub(lambda run: run[0].encode("utf-8", escape).decode("utf-8", escape), text)


def to_os_text(text: str) -> str:
    """Give text the form of a path, which os.fsencode turns into UTF-8 in any locale."""
    return os.fsdecode(text.encode(errors="replace"))


def is_printable(text: str) -> bool:
    return from_os_text(text).isprintable()


def replace_unprintable(name: str) -> str:
    """Put `_` in place of each character that cannot be printed."""
    if is_printable(name):
        return name
    return "".join(c if c.isprintable() else "_" for c in name)


def is_ascii(stream: TextIO) -> bool:
    """Python writes UTF-8 under LC_ALL=C too, so the locale is asked as well."""
    encodings = [stream.encoding or "utf-8"]
    if sys.platform != "win32":
        encodings.append(locale.getencoding())
    return not all("utf" in encoding.lower() for encoding in encodings)


def without_credentials(text: str) -> str:
    """Drop the password and the query of each URL: signed links carry their secret there."""
    return _URL.sub(r"\1\2", text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def and_list(words: Iterable[str]) -> str:
    *others, last = list(words) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def nearest(typed: str, known: Iterable[str]) -> str | None:
    """None if nothing is near. Among equals the first of `known` wins."""
    wanted = _letters(typed)
    spellings = {name: _letters(name) for name in known}
    likeness = {
        name: 1.0 if letters == wanted else SequenceMatcher(None, wanted, letters).ratio()
        for name, letters in spellings.items()
    }
    best = max(likeness, key=likeness.__getitem__, default=None)
    if best is None or likeness[best] == 1:
        return best
    for name, letters in spellings.items():
        if _is_swap(wanted, letters):
            return name
    if likeness[best] >= _LEAST_LIKENESS:
        return best
    if len(wanted) >= _SHORTEST_ABBREVIATION:
        return next((name for name, full in spellings.items() if full.startswith(wanted)), None)
    return None


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _is_swap(typed: str, name: str) -> bool:
    """Two neighbouring letters changed places, which the ratio punishes in a short word."""
    swaps = (name[:i] + name[i + 1] + name[i] + name[i + 2 :] for i in range(len(name) - 1))
    return len(typed) == len(name) > 2 and typed in swaps
