"""What the lab's builds accept, as data, so that a test can plan for a build without having it.

tests/llamacpp/test_stored_builds.py compares the files with the builds, and can write them again.
"""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from llamafit.llamacpp.build import Server
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.help_text import dated_capabilities

FOLDER = Path(__file__).with_name("data") / "builds"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
LATER_NUMBER = 12774


def read(build):
    """The fields of its `Capabilities`, and its build `number`."""
    return json.loads((FOLDER / f"{build}.json").read_bytes())


@functools.cache
def capabilities(build):
    """`later` stands for a build that cannot be installed: `debian` with a new flag and number."""
    if build == "later":
        debian = capabilities("debian")
        arities = {**debian.arities, "--moe-cache-cpu-share": 1}
        return replace(debian, arities=arities, **dated_capabilities(arities, LATER_NUMBER))
    return msgspec.convert(read(build), Capabilities)


@dataclass(frozen=True)
class StoredServer(Server):
    """Lists the given devices and runs nothing, so it cannot probe."""

    listing: str = ""

    def list_devices(self, rpc, variables):
        return self.listing

    def accepts(self, words):
        return False

    def log_backends(self, unset=""):
        return ""
