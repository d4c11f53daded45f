"""--output, for the commands that print a file. PowerShell's > would write it as UTF-16."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from llamafit.errors import InputError
from llamafit.shell import expand_home
from llamafit.storage import replace_file

OutputFile = Annotated[
    str | None, typer.Option("--output", metavar="FILE", help="Write it to FILE, as UTF-8.")
]


def write_output(text: str, name: str | None, inputs: Iterable[str] = ()) -> None:
    """To stdout if there is no name. `inputs` are words that may name a file that was read."""
    data = os.fsencode(text)  # as bytes, since a model's path need not be valid text
    if name is None or name == "-":
        typer.echo(data, nl=False)
        return
    if not name or name.startswith("--"):
        raise InputError("--output needs a value: FILE.")
    path = Path(expand_home(name))
    try:
        _require_replaceable(path, inputs)
        if path.exists() and not path.is_file():  # such as a pipe
            path.write_bytes(data)
        else:
            replace_file(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise InputError(
            f"--output: cannot write {name}: {error.strerror}. Name a file that you may write to, "
            "in a folder that exists and has room."
        ) from None


def _require_replaceable(path: Path, inputs: Iterable[str]) -> None:
    if path.suffix.lower() == ".gguf":
        raise InputError(f"--output would overwrite {path}, which is named like a model.")
    if not path.is_file():
        return
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            raise InputError(f"--output would overwrite {path}, which is a model. Name a new file.")
    if any(os.path.isfile(word) and path.samefile(word) for word in inputs):
        raise InputError(f"--output would overwrite {path}, which is an input. Name a new file.")
    if not os.access(path, os.W_OK):  # a rename would pay no heed to that
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
