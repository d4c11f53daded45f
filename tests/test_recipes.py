"""Every shell recipe of the docs, run by bash against a real llamafit and a real build.

The models are hollow ones under the recipes' names. The server answers questions and probes, and
notes a real start in place of making it. So do the other programs that a recipe names.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamafit.llamacpp.address import address_of
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims, State
from tests.lab.hollow.vocab import Vocab
from tests.stand_in_hub import Hub
from tests.support import ROOT, zoo

pytestmark = pytest.mark.usefixtures("debian")

REAL = ["sh", "bash", "env", "cat", "mkdir", "ln", "cp", "rm", "head", "tail", "sort", "xargs"]
# They need a network or an image, or have tests of their own.
LEFT_OUT = ["docker", "curl", "systemctl", "journalctl", "pip", "pipx", "uv", "brew", "python"]
LEFT_OUT += ["examples/quickstart.sh", "tests/run.sh", ".ci/run", "ggml-rpc-server"]
STARTERS = ["llama-server", "llama-bench", "llama-cli", "llama-swap"]


def recipes():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(r"^ *```(?:sh|bash)\n(.*?)^ *```", page.read_text("utf-8"), re.M | re.S)
        blocks += re.findall(r"^\| [^|`]+ \| `(llamafit [^`]+)` \|$", page.read_text("utf-8"), re.M)
        for index, block in enumerate(blocks, 1):
            runs_llamafit = re.search(r"^(?:[^#\n]*[ (/])?llamafit[ )]", block, re.M)
            if runs_llamafit and not block.startswith("docker"):
                yield pytest.param(block, id=f"{page.stem}-{index}")


class Shell:
    def __init__(self, home, hub):
        self.home, self.hub = home, hub
        self.rpc_port = support.free_port()
        self.starts = home / "starts.txt"
        self.starts.touch()
        (home / "bin").mkdir()
        for name in REAL:
            (home / "bin" / name).symlink_to(shutil.which(name))
        (home / "bin/llamafit").symlink_to(Path(sys.executable).with_name("llamafit"))
        for name in LEFT_OUT:
            self._script(name if "/" in name else f"bin/{name}", "")
        self._script("bin/ssh", 'shift; exec "$@"')
        for name in STARTERS:
            real = support.LAB / "debian/bin" / name
            questions = '*--help*|*--version*|*--list-devices*|*"--fit on"*'
            code = f'case "$*" in {questions}) PATH=/usr/bin:/bin exec {real} "$@" ;; esac'
            self._script(f"bin/{name}", f'{code}\necho {name} "$@" >>{self.starts}')

    def _script(self, name, code):
        path = self.home / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{code}\n")
        path.chmod(0o755)

    def provide_models(self, recipe):
        model = self._model_with_nextn() if "draft-mtp" in recipe else zoo("tiny-dense")
        names = re.findall(r"(?:~/)?([\w./-]+\.gguf)", recipe)
        for name in {*names, "models/model.gguf"}:
            path = self.home / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.symlink_to(model)
        for repo in re.findall(r"(?:-hf |hf\.co/)([\w.-]+/[\w.-]+)", recipe):
            self.hub.repos[repo] = {"tiny-Q4_K_M.gguf": model}
        for name, tag in re.findall(r"llamafit \w+ ([\w.-]+):([\w.-]+)", recipe):
            self._store_in_ollama(name, tag)

    def _model_with_nextn(self):
        dims, state = Dims(4, 256, 256, 4, 4, 256, 32768), State(2048, 128, 16, 2)
        model = archs.qwen35(
            "Tiny MTP", Vocab("gpt2", 2048, 1700, "qwen2"), dims, state, nextn=True
        )
        return model.write(self.home / "with-nextn.gguf")[0]

    def _store_in_ollama(self, name, tag):
        store, digest = self.home / "ollama", "0" * 64
        manifest = store / "manifests/registry.ollama.ai/library" / name / tag
        manifest.parent.mkdir(parents=True, exist_ok=True)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
        manifest.write_text(json.dumps({"layers": [layer]}))
        if not (store / "blobs").exists():
            (store / "blobs").mkdir()
            (store / f"blobs/sha256-{digest}").symlink_to(zoo("tiny-dense"))

    @contextlib.contextmanager
    def rpc_server(self):
        argv = [support.LAB / "debian/bin/ggml-rpc-server", "-H", "127.0.0.1", "-p", self.rpc_port]
        with support.serving(argv, self.home, self.rpc_port) as far:
            support.wait_for(lambda: address_of(far.process.pid) or far.process.poll())
            yield

    def run(self, recipe, *bash_flags):
        port = str(support.free_port())
        # No address in a recipe is dialled or listened on.
        recipe = re.sub(r"--rpc[ =]\S+", f"--rpc 127.0.0.1:{self.rpc_port}", recipe)
        recipe = re.sub(r"--host[ =]\S+", "--host 127.0.0.1", recipe)
        recipe = re.sub(r"--port \d+", f"--port {port}", recipe)
        recipe = re.sub(r"llamafit (check|tune) (?!--forget)", r"llamafit \1 --dry-run ", recipe)
        environment = {
            **{name: value for name, value in os.environ.items() if name.startswith("XDG_")},
            "HOME": str(self.home),
            "PATH": str(self.home / "bin"),
            "OLLAMA_MODELS": str(self.home / "ollama"),
            "HF_ENDPOINT": self.hub.url,
            "LLAMA_ARG_PORT": port,
            "LLAMAFIT_RAM": "4G",  # whatever else is running here
        }
        argv = [shutil.which("bash"), *bash_flags, "-c", recipe]
        return subprocess.run(argv, env=environment, cwd=self.home, capture_output=True, text=True)


@pytest.fixture
def shell(tmp_path):
    hub = Hub()
    yield Shell(tmp_path, hub)
    hub.stop()


def is_list_of_commands(recipe):
    """No line of such a recipe depends on another, so its first failure stands for all."""
    lines = [line.split(" #")[0] for line in recipe.replace("\\\n", "").splitlines() if line]
    return all(re.fullmatch(r"llamafit [^&|;>$]*", line) for line in lines)


@pytest.mark.parametrize("recipe", list(recipes()))
def test_a_recipe_works_and_starts_nothing_when_llamafit_fails(shell, recipe):
    if re.search(r"\.gguf|-hf |hf\.co/", recipe):  # it names a model, which is not there yet
        failed = shell.run(recipe, *(["-e"] if is_list_of_commands(recipe) else []))
        assert "Traceback" not in failed.stderr
        if "ln -s" in recipe:  # through the link, the server has the last word
            assert "model.gguf does not exist" in failed.stderr
        else:
            assert failed.returncode != 0 and shell.starts.read_text() == "", failed.stderr

    shell.provide_models(recipe)
    with shell.rpc_server() if "--rpc" in recipe else contextlib.nullcontext():
        worked = shell.run(recipe, "-e", "-o", "pipefail")
    assert worked.returncode == 0, worked.stderr
    if re.search(r"llamafit serve (?!.*--dry-run)|llama-server ", recipe):
        assert re.search(r"^llama-\w+ -", shell.starts.read_text(), re.M)


def test_the_containers_entry_point(shell):
    lines = dict(
        re.findall(r"^(ENV|ENTRYPOINT) (.*)", (ROOT / "examples/Dockerfile").read_text(), re.M)
    )
    command = f"{lines['ENV']} {shlex.join(json.loads(lines['ENTRYPOINT']))} model.gguf -c 32k"
    command = re.sub(r"/app/|/opt/llamafit/bin/", "bin/", command)
    command = command.replace("=8080", f"={support.free_port()}")
    shell.provide_models(command)
    assert shell.run(command).returncode == 0
    assert "-c 32768" in shell.starts.read_text()
