"""An object with no plan has every field that docs/json.md promises."""

import re

import pytest

from llamafit.errors import DoesNotFitError
from tests import stored_builds, support
from tests.support import zoo

PAGE = (support.ROOT / "docs/json.md").read_text("utf-8")


def promised(heading):
    """The fields in the first column of the first table under this heading."""
    table = re.search(r"(\|.*\n)+", PAGE.split(f"## {heading}\n")[1])[0]
    return {
        name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }


PLAN = promised("A plan") - {"model"}
ROUTER = promised("A router") - {"takes"}


@pytest.fixture
def full_card(stored_server, monkeypatch):
    def fail(*_):
        raise DoesNotFitError("a GPU is full")

    monkeypatch.setattr(stored_builds.StoredServer, "list_devices", fail)
    return stored_server()


def test_a_line_that_is_passed_on(cli, stored_server):
    line = ["--docker-repo", "ai/model", "--server", stored_server(), "--json"]
    shown = cli("flags", *line).json
    assert shown.keys() >= PLAN and (shown["fits"], shown["refusal"]) == (None, None)


def test_a_router_that_is_passed_on(cli, debian, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    shown = cli("flags", "--models-dir", empty, "--server", debian, "--json").json
    assert shown.keys() >= PLAN | ROUTER


def test_a_router_on_a_card_that_cannot_be_listed(cli, script, tmp_path):
    model = support.link(tmp_path / "models/tiny.gguf", zoo("tiny-dense"))
    server = script("debian", listing="echo out of memory; exit 1")
    result = cli("flags", "--models-dir", model.parent, "--server", server, "--json")
    assert result.status == 3 and result.json.keys() >= PLAN | ROUTER


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("explain MODEL", PLAN),
        ("check MODEL", PLAN | promised("`check`")),
        ("tune MODEL", PLAN | {"turn", "timed_turn", "candidates", "learnt", "saved"}),
        ("config router FOLDER", promised("`config`")),
        ("list FOLDER", {"models", "strays", "searched"}),
        ("devices", {"pools", "devices", "measurements"}),
        ("explain", {"servers"}),
    ],
)
def test_a_card_that_cannot_be_listed(cli, full_card, tmp_path, line, fields):
    model = support.link(tmp_path / "models/tiny.gguf", zoo("tiny-dense"))
    words = [{"MODEL": model, "FOLDER": model.parent}.get(word, word) for word in line.split()]
    result = cli(*words, "--server", full_card, "--json")
    assert result.status == 3 and result.json["refusal"] and result.json.keys() >= fields


def test_a_model_that_a_router_leaves_out(cli, tmp_path):
    support.link(tmp_path / "models/large.gguf", zoo("deepseek-v3"))
    line = ["--models-dir", tmp_path / "models", "--gpu", "8G", "--gpu-only", "--json"]
    (model,) = cli("explain", *line).json["models"]
    assert model.keys() >= PLAN - {"schema"} | {"name", "takes"}
