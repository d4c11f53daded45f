"""Starts llama-server with flags that fit your model and your hardware."""

import importlib
from typing import TYPE_CHECKING

from llamafit.errors import DoesNotFitError, InputError, LlamafitError, ServerError
from llamafit.version import __version__

if TYPE_CHECKING:
    from llamafit.api import Plan, plan

__all__ = [
    "DoesNotFitError",
    "InputError",
    "LlamafitError",
    "Plan",
    "ServerError",
    "__version__",
    "plan",
]


def __getattr__(name: str) -> object:
    """The planner is imported on first use, so that the command line can first guard Ctrl-C."""
    if name in ("Plan", "plan"):
        return getattr(importlib.import_module("llamafit.api"), name)
    raise AttributeError(f"module 'llamafit' has no attribute '{name}'")
