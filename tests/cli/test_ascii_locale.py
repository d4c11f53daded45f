"""llama-server takes names and paths as bytes, so the locale must not change them."""

import json
import sys

import pytest

from tests import support
from tests.support import LLAMAFIT, zoo

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere paths are always Unicode"),
    pytest.mark.usefixtures("warm_cache"),
]
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0"}


@pytest.fixture
def model(tmp_path):
    return support.link(tmp_path / "mödels/zoë.gguf", zoo("tiny-dense"))


def test_a_preset_is_served_under_its_own_names(debian, model, tmp_path):
    preset = tmp_path / "preset.ini"
    preset.write_text(f"[Noël]\nmodel = {model}\nc = 512\n", "utf-8")
    argv = ["env", *map("=".join, ASCII.items()), *LLAMAFIT, "serve", "--models-preset", preset]
    with support.serving([*argv, "--server", debian, "--no-probe"], tmp_path) as served:
        assert served.started(), served.log.read_text()
        body = {"model": "Noël", "prompt": "Hello", "n_predict": 1}
        assert served.call("/completion", body)["tokens_predicted"] == 1


@pytest.mark.parametrize(("kind", "name"), [("router", "[zoë]"), ("llama-swap", '"zoë":')])
def test_a_config_and_its_json_keep_names_and_paths(model, tmp_path, kind, name):
    output = tmp_path / "ë.json"
    line = ["config", kind, model.parent, "--gpu", "8G", "--json", "--output", output]
    result = support.run(*line, variables=ASCII)
    assert result.returncode == 0, result.stderr
    written = json.loads(output.read_bytes())
    assert written["models"][0]["name"] == "zoë"
    assert name in written["config"] and str(model) in written["config"]


def test_an_error_names_the_character():
    assert "zo\\xeb.gguf" in support.run("explain", "zoë.gguf", variables=ASCII).stderr
