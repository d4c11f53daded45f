"""What Windows' shells leave to a program. tests/lab/windows runs the rest under Wine."""

import errno
import json
import shutil
import sys
from pathlib import Path

import pytest

from llamafit.cli import app
from llamafit.errors import ServerError
from llamafit.llamacpp import build, process
from tests import support
from tests.support import zoo

PRETEND = "--gpu", "24G"


@pytest.fixture
def models(tmp_path, monkeypatch):
    folder = tmp_path / "models [new]"
    folder.mkdir()
    for name in ("tiny-dense", "tiny-moe"):
        support.link(folder / f"{name}.gguf", zoo(name))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    return folder


@pytest.mark.parametrize("word", ["~/models [new]", "~/models [new]/*.gguf", "~/*/tiny-???*.gguf"])
def test_a_tilde_and_wildcards_are_expanded(cli, models, word):
    listed = cli("list", word, *PRETEND, "--json").json["models"]
    assert [model["name"] for model in listed] == ["tiny-dense", "tiny-moe"]


def test_a_wildcard_may_name_one_model(cli, models):
    assert cli("flags", models / "*moe*", *PRETEND, "--json").value("-m").endswith("moe.gguf")
    assert cli("flags", models / "*.gguf", *PRETEND).is_error(2, "second model")
    assert cli("flags", "-m", models / "*moe*", *PRETEND, "--json").value("-m").endswith("moe.gguf")
    assert cli("flags", "-m", models / "*.gguf", *PRETEND).is_error(2, "second model")
    assert cli("list", models / "*.bin").is_error(2, "*.bin does not exist")


@pytest.mark.parametrize(
    "line", ["config router {} --gpu 24G", "config llama-swap {} --gpu 24G", "devices --json"]
)
def test_output_writes_what_would_be_printed(cli, models, tmp_path, line):
    words, path = [word.format(models) for word in line.split()], tmp_path / "é.txt"
    written = cli(*words, "--output", path)
    assert (written.status, written.out) == (0, "")
    assert path.read_text("utf-8") == cli(*words).out


def test_output_loses_nothing(cli, models, tmp_path):
    (path := tmp_path / "kept.ini").write_text("mine")
    assert cli("config", "router", tmp_path / "none", "--output", path).status == 2
    assert path.read_text() == "mine"
    assert cli("devices", "--output", tmp_path / "no/such").is_error(2, "cannot write")
    assert cli("devices", "--output", tmp_path / "a.gguf").is_error(2, "like a model")
    assert cli("devices", "--output", path).status == 0 and json.loads(path.read_text())["pools"]
    assert cli("completion", "bash", "--output", path).out == "" and "complete" in path.read_text()


def test_output_replaces_no_model_and_no_input(cli, models, tmp_path):
    blob, keys, machine = (tmp_path / name for name in ("sha256-12", "keys", "machine.json"))
    shutil.copy(zoo("tiny-dense"), blob)
    keys.write_text("secret")
    cli("devices", *PRETEND, "--output", machine)
    before = [path.read_bytes() for path in (blob, keys, machine)]
    config = "config", "router", models, *PRETEND
    refused = cli(*config, "--output", blob)
    assert refused.status == 2 and "is a model" in refused.err
    assert cli(*config, "--api-key-file", keys, "--output", keys).status == 2
    assert cli("devices", "--machine", machine, "--output", machine).is_error(2, "is an input")
    assert [path.read_bytes() for path in (blob, keys, machine)] == before


def test_a_failure_leaves_the_old_output(cli, models, tmp_path):
    (path := tmp_path / "kept.ini").write_text("mine")
    too_small = *PRETEND, "--ram", "1M", "--vram", "1M"
    refused = cli("config", "router", models, *too_small, "--json", "--output", path)
    assert refused.status == 3 and refused.json["config"] is None
    assert path.read_text() == "mine"


@support.not_on_windows("there is no ulimit")
def test_a_full_disk_leaves_the_old_output(tmp_path):
    (path := tmp_path / "kept.ini").write_text("mine")
    no_room = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    full = support.run("devices", *PRETEND, "--output", path, before=no_room)
    assert full.returncode == 2 and "cannot write" in full.stderr
    assert path.read_text() == "mine" and not list(tmp_path.glob("*.partial"))


@support.not_on_windows("files have no such mode")
def test_output_keeps_a_link_and_the_mode(cli, tmp_path):
    (path := tmp_path / "real.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(path)
    assert cli("devices", "--output", link).status == 0 and link.is_symlink()
    assert json.loads(path.read_text())["pools"] and path.stat().st_mode & 0o777 == 0o600


def test_a_misplaced_output_is_named(cli, models):
    assert cli("list", models, "--json", "--output", "a.json").is_error(2, "is for config")
    assert cli("devices", "--output", "--json").is_error(2, "needs a value")


def test_the_current_folder_comes_last(tmp_path, monkeypatch):
    for folder in ("here", "named", "on path"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "llama-server.exe").touch(0o755)
    monkeypatch.chdir(tmp_path / "here")

    def folder_of(given, path):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            found = build.find_server(given, {"PATH": str(tmp_path / path)})
        return Path(found).parent.name

    assert folder_of(str(tmp_path / "named"), "on path") == "named"
    assert folder_of(None, "on path") == "on path"
    assert folder_of(None, "none") == folder_of("./llama-server", "on path") == "here"


def test_a_missing_dll_is_named(monkeypatch):
    monkeypatch.setattr(process, "run", lambda *_: process.Output("", 3221225781, False))
    with pytest.raises(ServerError, match=r"lacks a DLL \(status 0xC0000135\).*cudart"):
        build.read_server("llama-server.exe", {})


def test_a_closed_pipe_is_an_invalid_argument(cli, monkeypatch):
    def write_to_closed_pipe(*_):
        monkeypatch.setattr(sys, "platform", "win32")
        monkeypatch.setattr(sys.stdout, "fileno", lambda: 1000, raising=False)
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(app, "run", write_to_closed_pipe)
    result = cli("devices")
    monkeypatch.undo()
    assert (result.status, result.err) == (141, "")
