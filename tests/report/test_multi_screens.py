"""The screens of several models. UPDATE_SCREENS=1 writes them again."""

import re

import pytest

from tests import support

MODELS = (
    "gemma-3-12b",
    "gemma-3-12b-mmproj",
    "gpt-oss-20b",
    "nomic-embed-text-v1.5",
    "deepseek-v3",
)
LINES = {"list": "list models", "router": "explain --models-dir models"}


@pytest.mark.parametrize("name", LINES)
def test_a_screen(cli, monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for model in MODELS:
        support.link(tmp_path / f"models/{model}.gguf", support.zoo(model))
    (tmp_path / "models/page.gguf").write_text("<html>")
    for variable, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(variable, value)
    shown = cli(*LINES[name].split(), "--gpu", "3090", "--system-ram", "36G", "--ram", "32G").out
    shown = re.sub(r"\S+\.ini", "PRESET.ini", re.sub(r"\x1b\[[\d;]*m", "", shown))
    assert shown == support.expected_screen(name, shown)


def test_a_count_that_slows_a_model_and_a_download_that_joins_are_named(cli, monkeypatch, tmp_path):
    for model in ("llama-3.1-8b", "gemma-3-12b"):
        support.link(tmp_path / f"models/{model}.gguf", support.zoo(model))
    cached = tmp_path / f"hub/models--lab--tiny/snapshots/{'0' * 40}/tiny-Q4_K_M.gguf"
    support.link(cached, support.zoo("tiny-dense"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    line = "explain", "--models-dir", tmp_path / "models", "--gpu", "3060"
    assert "must run partly from RAM" in cli(*line, "--models-max", "2").out
    shown = cli(*line).out
    assert "partly from RAM" not in shown and "your downloads: lab/tiny:Q4_K_M." in shown
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "empty"))
    assert "lab/tiny" not in cli(*line).out
