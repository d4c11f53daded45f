"""Finds a program in given folders. On Windows, shutil.which tries the current folder first."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_WINDOWS_ENDINGS = (".exe", ".bat", ".cmd")


def path_folders(environment: Mapping[str, str]) -> list[str]:
    """Those of PATH. cmd also runs what is in the current folder, so on Windows that comes last."""
    folders = environment.get("PATH", os.defpath).split(os.pathsep)
    if sys.platform == "win32":
        return [*(folder.strip('"') for folder in folders if folder), os.curdir]
    return folders


def programs_named(name: str, folders: Iterable[str]) -> Iterator[str]:
    """As absolute paths, since a config that names one is read in another folder."""
    endings: tuple[str, ...] = ("",)
    if sys.platform == "win32" and not name.lower().endswith(_WINDOWS_ENDINGS):
        endings = _WINDOWS_ENDINGS
    for folder in folders:
        for ending in endings:
            path = os.path.join(folder, name + ending)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                yield str(Path(path).absolute())
