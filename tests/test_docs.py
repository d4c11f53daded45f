"""The docs against the code."""

import re

import pytest

from llamafit import __version__
from llamafit.cli.app import COMMANDS
from llamafit.hardware.machine import Measurement
from llamafit.hardware.reservations import LaunchRecord, Reservation
from llamafit.launch.quants import Quant
from llamafit.launch.record import ServerStatus
from llamafit.measure.check import CheckResult
from llamafit.measure.stopwatch import Timing
from llamafit.measure.tune import TunedRow, Tuning
from llamafit.model import header
from llamafit.options import OPTIONS
from llamafit.planner.decisions import solve
from llamafit.planner.plan import AT_START, LATER
from llamafit.report.check import check_object
from llamafit.report.quants import quant_object
from llamafit.report.servers import server_object
from llamafit.report.tune import tuning_object
from llamafit.turn import Turn
from tests import support
from tests.support import ROOT


def page(name):
    return (ROOT / name).read_text("utf-8")


def first_column(text):
    """Every name in backquotes in the first column of the page's tables."""
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`([^` ]+)[^`]*`", cell)}


def test_the_reference_has_every_command_option_and_limit():
    text = page("docs/commands.md")
    assert {n for n in first_column(text) if n.startswith("--")} == {o.name for o in OPTIONS}
    for option in OPTIONS:
        assert f"| `{f'{option.name} {option.metavar}'.strip()}` | {option.help}" in text
    assert re.findall(r"^## `(\w+)`", text, re.MULTILINE) == list(COMMANDS)
    for limit in (header.MAX_KEYS, header.MAX_TENSORS, header.MAX_ARRAY_ITEMS):
        assert f"{limit:,}" in text


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return {key for item in value for key in keys_in(item)} if isinstance(value, list) else set()


def test_the_json_page_has_exactly_the_fields(cli, tmp_path):
    model = support.zoo("llama-3.1-8b")
    support.link(tmp_path / "tiny.gguf", support.zoo("tiny-dense"))
    plan = solve(support.inputs("tiny-dense", support.machine()))
    unlisted = {"machine_file": None, "evidence": {"detail": ""}}
    row = TunedRow("", {}, 0, 1, Timing(Turn(), 1, 1), None, 0, None)
    objects = [
        cli("explain", support.zoo("qwen3.6-27b-mtp"), "--gpu", "32G", "-np", "2", "--json").json,
        cli("explain", model, "--gpu", "8G", "--gpu-only", "-c", "128k", "--json").json,
        cli("devices", "--gpu", "8G", "--json").json | unlisted,
        cli("explain", "--json").json | unlisted,
        cli("explain", "--models-dir", tmp_path, "--gpu", "8G", "--json").json,
        cli("config", "llama-swap", tmp_path, "--gpu", "8G", "--json").json,
        cli("list", tmp_path, "--gpu", "8G", "--json").json,
        server_object(
            ServerStatus(
                LaunchRecord(1, 0, 0, "", [], [Reservation("", "", "", 0, 0, 0, 0, 0)]), None
            )
        ),
        {"quants": quant_object(Quant("", "", plan), None)},
        tuning_object(Tuning(Turn(), None, [row], None, [], False, False, [])),
        check_object(CheckResult([], [], learnt=(Measurement("", "", 0, 0),))),
    ]
    assert first_column(page("docs/json.md")) == keys_in(objects)


def test_the_memory_page_has_every_kind():
    assert first_column(page("docs/memory.md")) >= {*AT_START, *LATER}


def test_the_version(cli):
    assert cli("--version").out == f"llamafit {__version__}\n"
    assert f"## {__version__}" in page("CHANGELOG.md")


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", path.read_text("utf-8"))
    assert [target for target in targets if not (path.parent / target).exists()] == []
