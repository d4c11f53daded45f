import pytest

from llamafit.llamacpp.settings import Settings
from tests import stored_builds

pytest.importorskip("resource", reason="the benchmarks use the lab, which is for Linux")

from benchmarks.router import settings_of  # noqa: E402


def test_two_commands_are_compared_without_their_address_and_name():
    line = "llama-server --ctx-size 4096 -np 2 --port 1 --alias a"
    found = settings_of(line.split(), stored_builds.capabilities("debian"))
    assert found == {Settings.ctx_size: 4096, Settings.parallel: 2}
