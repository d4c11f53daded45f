"""Text from files and other programs, made safe for a terminal or a shell."""

import locale
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from typing import TextIO

SECRET = "<secret>"
_URL = re.compile(r"\b((?:https?|socks\w*)://)(?:[^/@\s]*@)?([^?#\s]*)\S*")


def printable(text: str) -> str:
    """Show escape codes, line breaks and undecodable bytes as backslash sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_ascii(stream: TextIO) -> bool:
    """Python writes UTF-8 under LC_ALL=C too, so the locale is asked as well."""
    encodings = [stream.encoding or "utf-8"]
    if sys.platform != "win32":
        encodings.append(locale.getencoding())
    return not all("utf" in encoding.lower() for encoding in encodings)


def without_credentials(text: str) -> str:
    """Drop the password and the query of each URL: signed links carry their secret there."""
    return _URL.sub(r"\1\2", text)


def shell_line(words: Iterable[str], ascii_only: bool = False) -> str:
    if sys.platform == "win32":
        return subprocess.list2cmdline(map(printable, words))
    return " ".join(_quote(word, ascii_only) for word in words)


def _quote(word: str, ascii_only: bool) -> str:
    if word == SECRET:
        return word  # unquoted, so that a shell refuses the line until it is filled in
    if word.isprintable() and (word.isascii() or not ascii_only):
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
