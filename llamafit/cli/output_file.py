"""--output, for the commands that print a file. PowerShell's > would write it as UTF-16."""

import os
from pathlib import Path
from typing import Annotated

import typer

from llamafit.core.errors import InputError
from llamafit.core.paths import with_home

OutputFile = Annotated[
    str | None, typer.Option("--output", metavar="FILE", help="Write it to FILE, as UTF-8.")
]


def write_output(text: str, path: str | None) -> None:
    """To stdout if there is no path. As bytes, since a model's path need not be valid text."""
    data = os.fsencode(text)
    if path in (None, "-"):
        typer.echo(data, nl=False)
        return
    if str(path).lower().endswith(".gguf"):
        raise InputError(f"--output would overwrite {path}, which is named like a model.")
    try:
        Path(with_home(str(path))).write_bytes(data)
    except OSError as error:
        raise InputError(
            f"--output: cannot write {path}: {error.strerror}. Name a file in a folder that exists "
            "and that you may write to."
        ) from None
