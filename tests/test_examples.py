"""The examples and the ways to install, run as a user would."""

import configparser
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import support
from tests.support import ROOT, zoo

pytestmark = pytest.mark.usefixtures("lab")
EXAMPLES = ROOT / "examples"


@pytest.fixture
def on_path(monkeypatch):
    folders = [Path(sys.executable).parent, support.LAB / "cpu-9222/bin", os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))


def test_the_quickstart_answers_and_stops(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")  # downloads are kept from one run to the next
    monkeypatch.setenv("QUICKSTART_DIR", str(tmp_path / "quickstart"))
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("PIP_COMPILE", "0")
    with support.serving([EXAMPLES / "quickstart.sh", "-c", "2k"], tmp_path) as served:
        assert served.started(), served.log.read_text()
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [question], "temperature": 0, "max_tokens": 16}
        assert (
            "Paris" in served.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        )
        served.process.terminate()
        assert served.process.wait(60) == 0

    # Unlike a hollow model, a real one answers the workload's noise with any bytes at all.
    (model,) = (tmp_path / "quickstart").glob("*.gguf")
    flags = "-c", "256", "-np", "1", "--cache-ram", "12", "--json"
    report = cli("check", model, "--server", support.server("cpu-9222"), *flags).json
    assert report["held"] and report["untested"] == []


def test_an_install_from_git_serves_outside_the_checkout(tmp_path):
    """pip builds a wheel of what is committed. The quickstart's test installs the dependencies."""

    def run(*words, **options):
        return subprocess.check_output(words, cwd=tmp_path, text=True, **options)

    shutil.copytree(ROOT / "llamafit", tmp_path / "repo/llamafit")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "repo")
    git = "git", "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words)
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", "site"
    run(*pip, f"git+file://{tmp_path}/repo")

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = run(sys.executable, "-c", "import llamafit; print(llamafit.__file__)", env=environment)
    assert Path(where).is_relative_to(tmp_path / "site")
    argv = [tmp_path / "site/bin/llamafit", "serve", zoo("tiny-dense"), "-c", "1k"]
    argv += ["--server", support.server("cpu-9222")]
    with support.serving(argv, tmp_path, cwd="/", env=environment) as served:
        assert served.answers()


def test_pick_largest(on_path):
    def pick(card):
        files = map(zoo, ["llama-3.2-1b", "llama-3.3-70b-split-00001-of-00002", "qwen3-32b"])
        argv = [EXAMPLES / "pick-largest.sh", *files, "--", "--gpu", card, "--gpu-only", "-c", "8k"]
        result = subprocess.run(argv, capture_output=True, text=True)
        return result.returncode, Path(result.stdout).name[:9]

    assert [pick(card) for card in ("80G", "24G", "1G")] == [
        (0, "llama-3.3"),
        (0, "qwen3-32b"),
        (3, ""),
    ]


def commands():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(EXAMPLES / "llamafit.service")
    yield unit["Service"]["ExecStart"].replace("%h/.local/bin/", "").replace("8080", "${PORT}")
    for model in yaml.safe_load((EXAMPLES / "llama-swap.yaml").read_text())["models"].values():
        yield model["cmd"]


@pytest.mark.parametrize("command", list(commands()))
def test_the_commands_of_the_unit_and_of_llama_swap(on_path, tmp_path, command):
    port = support.free_port()
    words = shlex.split(command.replace("${PORT}", str(port)).replace("%t", str(tmp_path)))
    argv = [zoo("tiny-dense") if word.endswith(".gguf") else word for word in words]
    with support.serving(argv, tmp_path, port) as served:
        assert served.answers()


def test_completion_in_bash(on_path):
    script = """eval "$(llamafit completion bash)"
    COMP_WORDS=(llamafit serve -ncmoe 3 --gp) COMP_CWORD=4
    _llamafit_completion llamafit && echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "--gpu-only\n"
