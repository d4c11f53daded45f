"""Whole screens. After a change that is meant, UPDATE_SCREENS=1 writes them again."""

import re
import sys

import pytest

from llamafit.hardware import detect
from llamafit.hardware.nvidia import NvmlCard
from llamafit.measure.check import CheckResult
from llamafit.measure.meter import PoolReading
from llamafit.planner.decisions import solve
from llamafit.report.check import show_check
from llamafit.report.page import Page
from llamafit.units import GIB, MIB
from tests import support

CARDS = [
    NvmlCard("NVIDIA GeForce RTX 4060", "GPU-0", 8188 * MIB, 7988 * MIB, (8, 9), 272.0),
    NvmlCard("NVIDIA GeForce RTX 3060", "GPU-1", 12288 * MIB, 12000 * MIB, (8, 6), 360.0),
]
SCREENS = {
    "one-card": "explain llama-3.1-8b.gguf -c 32k --device CUDA0",
    "experts": "explain qwen3-30b-a3b.gguf --vram 6G,9G",
    "unified": "explain gemma-3-12b.gguf --unified metal:32G --mmproj gemma-3-12b-mmproj.gguf",
    "eight-cards": "explain deepseek-v3.gguf -c 16k --gpu 96G,80G,48G,48G,32G,24G,24G,16G",
    "refusal": "explain llama-3.3-70b.gguf -c 64k --gpu 24G --ram 24G",
    "slow": "explain qwen3-32b.gguf --device CUDA1",
    "details": "explain qwen3-30b-a3b.gguf --vram 6G,9G --details",
    "devices": "devices",
    "nothing-started": "explain",
    "help": "serve --help",
}


@pytest.fixture
def screen(cli, monkeypatch):
    monkeypatch.chdir(support.ZOO)
    monkeypatch.setattr(detect, "read_cards", lambda: CARDS)

    def show(line, columns=80, **variables):
        terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(columns)}
        for name, value in (terminal | variables).items():
            monkeypatch.setenv(name, value)
        return cli(*line.split()).out

    return show


def plain(text):
    return re.sub("\x1b\\[[0-9;]*m", "", text)


@pytest.mark.parametrize("name", SCREENS)
def test_at_80_columns(screen, name):
    text = plain(screen(SCREENS[name]))
    assert text == support.expected_screen(name, text)
    to_copy = ("llama-server ", "llamafit ", "-ot ")
    assert all(
        len(line) <= 80 for line in text.splitlines() if not line.strip().startswith(to_copy)
    )


def test_at_120_columns(screen):
    text = plain(screen(SCREENS["eight-cards"] + " --details", 120))
    assert text == support.expected_screen("eight-cards-wide", text)


def test_no_color(screen):
    colour = re.compile("\x1b\\[[0-9;]*3[0-7]m")
    assert colour.search(screen(SCREENS["one-card"]))
    assert not colour.search(screen(SCREENS["one-card"], NO_COLOR="1"))


def test_a_verdict(capsys):
    card, host = solve(
        support.inputs("llama-3.1-8b", support.machine(12), "-c 8k -cram 8192")
    ).pools
    readings = [PoolReading(card, card.planned_bytes + 300 * MIB), PoolReading(host, 9 * GIB)]
    show_check(Page(sys.stdout), CheckResult(readings, []))
    text = capsys.readouterr().out
    assert text == support.expected_screen("verdict", text)
