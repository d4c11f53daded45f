"""llamafit under the name llama-server, for tools that only take a path to the server."""

import sys
from collections.abc import Mapping
from pathlib import Path

from llamafit.core.errors import ServerError

SERVER_NAME = "llama-server"
# Set for a program that llamafit asks about itself.
ASKED_VARIABLE = "_LLAMAFIT_ASKS"


def is_named_as_server(program: str) -> bool:
    return Path(program).stem.lower() == SERVER_NAME


def is_llamafit(path: str) -> bool:
    """Whether this is a link to llamafit, or a copy of it that is running now."""
    real = Path(path).resolve()
    if real.stem.lower() == "llamafit":
        return True
    running = Path(sys.argv[0] if sys.argv else "").resolve()
    return (real.parent, real.stem) == (running.parent, running.stem)


def refuse_to_be_asked(environment: Mapping[str, str]) -> None:
    """A script that starts llamafit is no server, and asking it would never end."""
    if environment.get(ASKED_VARIABLE):
        raise ServerError("this is llamafit again, and not the real llama-server")
