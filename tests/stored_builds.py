"""What the lab's builds accept, as data, so that a test can plan for a build without having it.

tests/llamacpp/test_stored_builds.py compares the files with the builds, and can write them again.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import msgspec

from llamafit.llamacpp import newest_build
from llamafit.llamacpp.build import Server
from llamafit.llamacpp.capabilities import Capabilities

FOLDER = Path(__file__).with_name("data") / "builds"
FILES = {path.stem: path for path in sorted(FOLDER.glob("*.json"))} | {"debian": newest_build.FILE}
NAMES = list(FILES)


def read(build):
    """The fields of its `Capabilities`, and its build `number`."""
    return json.loads(FILES[build].read_bytes())


@functools.cache
def capabilities(build):
    """`later` is the newest build that llamafit knows, which cannot be installed here."""
    if build == "later":
        return newest_build.newest_build()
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
