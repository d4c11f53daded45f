"""The docs against the code."""

import os
import re

import pytest

from llamafit import __version__
from llamafit.advice.quants import Quant
from llamafit.advice.search import Match, SearchResult
from llamafit.cli.app import COMMANDS
from llamafit.hardware import detect
from llamafit.hardware.launch_record import LaunchRecord, Reservation
from llamafit.hardware.machine import Measurement
from llamafit.hardware.ram import Ram
from llamafit.launch import port
from llamafit.llamacpp import process
from llamafit.measure.check import CheckResult
from llamafit.measure.tune import TunedRow, Tuning, TurnSpeeds
from llamafit.model import header
from llamafit.options import OPTIONS
from llamafit.planner.decisions import solve
from llamafit.planner.plan import AT_START, LATER
from llamafit.report.check import check_object
from llamafit.report.quants import quant_object
from llamafit.report.search import search_object
from llamafit.report.status_json import status_object
from llamafit.report.tune import tuning_object
from llamafit.status.servers import ModelStatus, ServerStatus, Status
from llamafit.turn import Turn
from llamafit.units import GIB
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
    assert re.findall(r"^\| `llamafit (\w+)", text, re.MULTILINE) == list(COMMANDS)
    for limit in (header.MAX_KEYS, header.MAX_TENSORS, header.MAX_ARRAY_ITEMS):
        assert f"{limit:,}" in page("docs/refusals.md")


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return {key for item in value for key in keys_in(item)} if isinstance(value, list) else set()


def test_the_json_page_has_exactly_the_fields(cli, tmp_path):
    model = support.zoo("llama-3.1-8b")
    support.link(tmp_path / "tiny.gguf", support.zoo("tiny-dense"))
    plan = solve(support.inputs("tiny-dense", support.machine()))
    unlisted = {"machine_file": None, "evidence": {"detail": ""}}
    row = TunedRow("", {}, 0, 1, TurnSpeeds(1, 1, 1), None, 0, None)
    record = LaunchRecord(1, 0, 0, "", [], [Reservation("", "", "", 0, 0, 0, 0, 0)])
    server = ServerStatus(record, "ended", models=[ModelStatus("", "")], is_router=True)
    objects = [
        cli("explain", support.zoo("qwen3.6-27b-mtp"), "--gpu", "32G", "-np", "2", "--json").json,
        cli("explain", model, "--gpu", "8G", "--gpu-only", "-c", "128k", "--json").json,
        cli("devices", "--gpu", "8G", "--json").json | unlisted,
        cli("explain", "--json").json | unlisted,
        cli("explain", "--models-dir", tmp_path, "--gpu", "8G", "--json").json,
        cli("config", "llama-swap", tmp_path, "--gpu", "8G", "--json").json,
        cli("list", tmp_path, "--gpu", "8G", "--json").json,
        status_object(Status([server], [], [])),
        search_object(SearchResult([], [Match("", 0)], 0, support.machine())),
        {"quants": quant_object(Quant("", "", plan), None)},
        tuning_object(Tuning(Turn(), None, [row], None, [], False, False, [])),
        check_object(CheckResult([], [], learnt=(Measurement("", "", 0, 0),))),
    ]
    assert first_column(page("docs/json.md")) == keys_in(objects)


def test_the_memory_page_has_every_kind():
    assert set(re.findall(r"`(\w+)`", page("docs/memory.md"))) >= {*AT_START, *LATER}


def test_the_version(cli):
    assert cli("--version").out == f"llamafit {__version__}\n"
    assert f"## {__version__}" in page("CHANGELOG.md")


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "path", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "tests/lab/README.md"], ids=lambda p: p.name
)
def test_links_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        target = path.parent / name if name else path
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def screens():
    for path in PAGES:
        blocks = re.findall(r"^```console\n\$ llamafit (.*?)\n(.*?)^```", page(path), re.M | re.S)
        yield from (pytest.param(path, *block, id=f"{path.stem}: {block[0]}") for block in blocks)


@support.not_on_windows("rich may leave the last column free")
@pytest.mark.parametrize(("path", "line", "expected"), list(screens()))
def test_a_screen_is_what_llamafit_prints(cli, stored_server, monkeypatch, path, line, expected):
    """On an RTX 3060 with 32 GB of RAM. A line of three dots stands for any lines."""
    card = "CUDA0: NVIDIA GeForce RTX 3060 (11909 MiB, 11790 MiB free)"
    variables = {"COLUMNS": "80", "TERM": "xterm", "LLAMAFIT_NO_PROBE": "1"}
    variables["PATH"] = os.path.dirname(stored_server(devices=[card]))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(support.ZOO)
    monkeypatch.setattr(detect, "detect_ram", lambda: Ram(32 * GIB, 29 * GIB))
    monkeypatch.setattr(port, "require_free", lambda hosts, port: None)
    monkeypatch.setattr(process, "become", lambda argv, environment: None)
    result = cli(*line.split(), terminal=True)
    shown = re.sub(r"\x1b\[[\d;]*m", "", result.err + result.out)
    if os.environ.get("UPDATE_SCREENS") and "...\n" not in expected.splitlines(keepends=True):
        path.write_text(page(path).replace(f"{line}\n{expected}", f"{line}\n{shown}"), "utf-8")
        expected = shown
    parts = map(re.escape, re.split(r"(?m)^\.\.\.\n", expected))
    assert re.fullmatch(r"(?:.*\n)*".join(parts), shown), shown
