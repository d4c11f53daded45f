"""Refuses an -ot pattern that would backtrack without end, here and in llama-server alike."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable

from llamafit.core.errors import InputError
from llamafit.core.request import Override
from llamafit.core.secrets import masked
from llamafit.model.shape import Model

LIMIT_S = 2.0  # of CPU time. A sound pattern takes milliseconds on the largest model
_MOST_SAFE_REPEATS = 2
_MOST_SAFE_GROUPS = 4
_WALL_LIMIT_S = 10

# `re` cannot be given a time limit, so it is tried in a process that ends itself.
_TRIAL = """
import faulthandler, json, re, signal, sys
patterns, names, limit, wall_limit = json.load(sys.stdin)
faulthandler.dump_traceback_later(wall_limit, exit=True)
if hasattr(signal, "setitimer"):
    signal.setitimer(signal.ITIMER_VIRTUAL, limit)
for pattern in patterns:
    print("begun", flush=True)
    list(map(re.compile(pattern).search, names))
"""


def require_quick(overrides: Iterable[Override], model: Model, flag: str) -> None:
    doubtful = [pattern for pattern, _ in overrides if _may_backtrack(pattern)]
    if doubtful and (slow := _first_slow(doubtful, [tensor.name for tensor in model.tensors])):
        raise InputError(
            f"the {flag} pattern '{masked(slow)}' takes too long to match, and would "
            "stall llama-server too. Use fewer repeats, and none inside another as in (.*)*."
        )


def _may_backtrack(pattern: str) -> bool:
    return (
        bool(re.search(r"\)[*+{]", pattern))
        or len(re.findall(r"(?<!\\)[*+?{]", pattern)) > _MOST_SAFE_REPEATS
        or pattern.count("(") > _MOST_SAFE_GROUPS
    )


def _first_slow(patterns: list[str], names: list[str]) -> str | None:
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _TRIAL],
            input=json.dumps([patterns, names, LIMIT_S, _WALL_LIMIT_S]),
            capture_output=True,
            text=True,
        )
    except OSError:
        return None  # an embedded Python has no program to start
    begun = len(trial.stdout.split())
    return patterns[begun - 1] if trial.returncode and begun else None
