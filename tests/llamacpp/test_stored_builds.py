"""The stored capabilities against the real builds. UPDATE_BUILDS=1 writes them again."""

import json
import os
import subprocess

import msgspec
import pytest

from llamafit.llamacpp.help_text import build_number, parse_help
from tests import stored_builds, support


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize("build", stored_builds.NAMES)
def test_they_are_those_of_the_real_build(build):
    argv = [*support.on_cards(support.RTX_3060), support.server(build), "--version"]
    printed = build_number(subprocess.check_output(argv, text=True, stderr=subprocess.STDOUT))
    found = parse_help(support.help_text(build), printed)
    real = json.loads(msgspec.json.encode(found, order="deterministic"))
    real["number"] = printed if build == "debian" else support.number_of(build)
    if os.environ.get("UPDATE_BUILDS"):
        lines = ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in real.items())
        stored_builds.FILES[build].write_text(f"{{\n{lines}\n}}\n")

    stored = stored_builds.read(build)
    if real["number"] != stored["number"]:  # Debian's build moves, and its flags come and go
        for name in ("number", "arities", "choices", "variables"):
            del real[name], stored[name]
    # A field that the file lacks takes its default.
    assert vars(msgspec.convert(stored, type(found))) == vars(msgspec.convert(real, type(found)))
