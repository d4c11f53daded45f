"""Text from files and other programs, made safe for a terminal or a shell."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable

_URL = re.compile(r"\b(https?://)(?:[^/@\s]*@)?([^?#\s]*)\S*")


def printable(text: str) -> str:
    """Show escape codes, line breaks and undecodable bytes as backslash sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_credentials(text: str) -> str:
    """Drop the password and the query of each URL: signed links carry their secret there."""
    return _URL.sub(r"\1\2", text)


def shell_line(words: Iterable[str]) -> str:
    if sys.platform == "win32":
        return subprocess.list2cmdline(map(printable, words))
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
