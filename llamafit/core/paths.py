"""Expands ~ and wildcards, which cmd and PowerShell leave to the program."""

import glob
import os
import re


def with_home(word: str) -> str:
    return os.path.expanduser(word) if re.match(r"~($|[/\\])", word) else word


def expanded(word: str) -> list[str]:
    """The paths that a POSIX shell would make of this word, unless it names a file as it is."""
    if "\0" in word or os.path.lexists(word):
        return [word]
    path = with_home(word)
    if not re.search(r"[*?]", path):
        return [path]
    # Only * and ? are wildcards on Windows, and folders often have brackets in their names.
    return sorted(glob.glob(path.replace("[", "[[]"))) or [path]
