"""The command line. Imports wait until a command needs them, since every start pays for them."""

import contextlib
import importlib
import os
import sys

from llamafit.errors import InputError, LlamafitError

COMMANDS = ("serve", "explain", "flags", "check", "devices")
_INTERRUPTED, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # left closed, the server's log would go to a socket
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w"))
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except LlamafitError as error:
        status = _fail(str(error), error.status)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush it
        status = _CLOSED_PIPE if isinstance(error, BrokenPipeError) else _fail(str(error), 1)
    sys.exit(status)


def _run(words: list[str]) -> int:
    if words[:1] and words[0] in COMMANDS:
        return int(importlib.import_module(f"llamafit.cli.{words[0]}").run(words[1:]))
    if words[:1] and words[0] not in ("-h", "--help", "--version", "completion"):
        raise InputError(f"start with a command: {', '.join(COMMANDS)}. See llamafit --help.")
    from llamafit.cli.help import run

    return run(words)


def _fail(message: str, status: int) -> int:
    from llamafit.text import is_ascii, printable

    line = f"llamafit: {printable(message)}"
    with contextlib.suppress(OSError):
        if is_ascii(sys.stderr):
            line = line.encode("ascii", "backslashreplace").decode()
        print(line, file=sys.stderr, flush=True)
    return status
