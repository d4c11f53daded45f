"""Text from files and other programs, made safe for a terminal."""

import locale
import re
import sys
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


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
