"""The Typer app. Each command is the module of its name, which registers itself in its `app`."""

import importlib
import os
from collections.abc import Sequence
from typing import Annotated

import typer

from llamafit.errors import InputError
from llamafit.llamacpp.build import SERVER_NAME, is_named_as_server, refuse_to_be_asked
from llamafit.llamacpp.secrets import masked
from llamafit.text import nearest
from llamafit.version import __version__

COMMANDS = ("serve", "explain", "flags", "check", "tune", "list", "config", "devices", "completion")
COMPLETE_VARIABLE = "_LLAMAFIT_COMPLETE"
# What other programs call our commands.
_IN_OTHER_PROGRAMS = {
    "run": "serve",
    "start": "serve",
    "plan": "explain",
    "ps": "explain",
    "ls": "list",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"llamafit {__version__}")
        raise typer.Exit


def _llamafit(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Plans llama-server's memory for its whole life, then starts it."""


def make_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_llamafit,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        app.add_typer(importlib.import_module(f"llamafit.cli.{name}").app)
    return app


def _no_such_command(words: list[str]) -> InputError:
    first = words[0] if words else ""
    if meant := _IN_OTHER_PROGRAMS.get(first) or nearest(first, (*COMMANDS, "--help", "--version")):
        return InputError(f"{masked(first)} is no command. Did you mean `llamafit {meant}`?")
    return InputError(f"start with a command: {', '.join(COMMANDS)}. See llamafit --help.")


def run(words: list[str], program: str = "llamafit") -> int:
    """Returns the exit status. `program` is the path by which llamafit was started."""
    refuse_to_be_asked(os.environ)
    name = "llamafit"
    if is_named_as_server(program):
        # After `--`, a request for help is the server's, which is what its caller expects.
        asks_for_help = "--help" in words or "-h" in words
        name, words = SERVER_NAME, ["serve", "--", *words] if asks_for_help else ["serve", *words]
    if os.environ.get(COMPLETE_VARIABLE):
        from llamafit.cli.completion import complete

        return complete(make_app(), os.environ[COMPLETE_VARIABLE])
    if not words or words[0] not in (*COMMANDS, "-h", "--help", "--version"):
        raise _no_such_command(words)
    # Only the command that runs is imported.
    group = typer.main.get_command(make_app(words[:1] if words[0] in COMMANDS else COMMANDS))
    try:
        # Typer's own main would print errors in its form, and turn a closed pipe into status 1.
        with group.make_context(name, words) as context:
            return int(group.invoke(context) or 0)
    except typer.Exit as end:
        return end.exit_code
    except typer.TyperException as error:
        raise InputError(" ".join(error.format_message().split())) from None
