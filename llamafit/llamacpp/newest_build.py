"""The newest build that llamafit knows, which it plans for when there is no llama-server to ask.

newest_build.json is what the help of the newest build in the lab says. The flags and the behaviour
that upstream has added since then come from `Settings` and `help_text.py`.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.help_text import dated_capabilities
from llamafit.llamacpp.settings import SETTINGS

NEWEST_NUMBER = 12833
FILE = Path(__file__).with_name("newest_build.json")


@cache
def newest_build() -> Capabilities:
    stored = msgspec.json.decode(FILE.read_bytes())
    build = msgspec.convert(stored, Capabilities)
    arities, variables = dict(build.arities), set(build.variables or ())
    for setting in SETTINGS:
        if setting.since and setting.since > stored["number"]:
            arities |= dict.fromkeys(setting.flags, 1 if setting.read else 0)
            variables.update(setting.variables)
    return replace(
        build,
        arities=arities,
        variables=frozenset(variables),
        **dated_capabilities(arities, NEWEST_NUMBER),
    )
