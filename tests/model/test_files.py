"""Files as users really have them."""

import errno
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType

from llamafit.model import files
from llamafit.units import GIB
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims
from tests.lab.hollow.vocab import Vocab
from tests.lab.hollow.writer import Tensor, extend_with_hole, write_file
from tests.support import zoo

TINY = zoo("tiny-dense")


def plan_of(cli, path, *flags):
    result = cli("explain", path, "--gpu", "24G", "--json", *flags)
    assert result.status == 0, result.err
    return {key: result.json[key] for key in ("pools", "decisions", "context")}


def test_a_half_finished_download(cli, tmp_path):
    with (tmp_path / "half.gguf").open("wb") as file:
        file.write(files.LocalFile(zoo("llama-3.1-8b")).read(0, 10 << 20))
        extend_with_hole(file, int(2.3 * GIB))
    assert cli("serve", file.name).is_error(2, "2.3 of 4.6 GiB")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"GGUF\3\0\0\0\1", "ends inside its header"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (struct.pack("<Q", 2) + b"{}", "safetensors"),
        (b"PK\3\4", "PyTorch"),
        (b"tjgg\3\0\0\0", "old GGML"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF\4\0\0\0" + bytes(16), "version 4"),
        (b"hello", "not a GGUF"),
    ],
)
def test_other_formats(cli, tmp_path, content, cause):
    (path := tmp_path / "model.gguf").write_bytes(content)
    assert cli("explain", path).is_error(2, cause, "model.gguf")


def test_version_2_reads_as_version_3(cli, tmp_path):
    (path := tmp_path / "v2.gguf").write_bytes(b"GGUF\2" + Path(TINY).read_bytes()[5:])
    assert plan_of(cli, path) == plan_of(cli, TINY)


def test_shards_give_the_plan_of_the_whole_file(cli):
    whole, second = zoo("llama-3.3-70b"), zoo("llama-3.3-70b-split-00002-of-00002")
    assert plan_of(cli, second) == plan_of(cli, whole)
    assert cli("explain", second, "--json").value("-m").endswith("00001-of-00002.gguf")


def test_a_missing_shard_is_named(cli, tmp_path):
    first = zoo("llama-3.3-70b-split-00001-of-00002")
    path = support.link(tmp_path / "m-00001-of-00002.gguf", first)
    assert cli("explain", path).is_error(2, "m-00002-of-00002.gguf")
    assert cli("explain", path.rename(tmp_path / "m.gguf")).is_error(2, "one of 2 shards")


@pytest.mark.parametrize(
    "name",
    [
        "sha256-0f3a",
        "my 'model' [Q4] é $x.gguf",
        pytest.param('"quoted".gguf', marks=support.not_on_windows("a name cannot have quotes")),
        pytest.param(
            "bad\udcff.gguf",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="names must be Unicode"),
        ),
    ],
)
def test_any_file_name_and_a_link_to_it(cli, tmp_path, name):
    shutil.copy(TINY, blob := tmp_path / name)
    link = support.link(tmp_path / "link.gguf", blob)
    assert plan_of(cli, blob) == plan_of(cli, link) == plan_of(cli, TINY)
    assert cli("flags", blob, "--gpu", "8G").out.splitlines()[:2] == ["-m", str(blob)]
    assert cli("explain", blob).status == 0


def test_folders(cli, tmp_path):
    (folder := tmp_path / "models").mkdir()
    assert cli("explain", folder).is_error(2, "no GGUF model")
    shutil.copy(TINY, folder / "a.gguf")
    shutil.copy(zoo("tiny-swa-mmproj"), folder / "mmproj.gguf")
    assert plan_of(cli, folder) == plan_of(cli, TINY)
    shutil.copy(TINY, folder / "b.gguf")
    assert cli("explain", folder).is_error(2, "a.gguf, b.gguf")


@support.not_on_windows("there are no FIFOs")
def test_what_is_no_file(cli, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to("gone")
    os.mkfifo(pipe := tmp_path / "pipe")
    assert cli("serve", tmp_path / "nothing.gguf").is_error(2, "does not exist")
    assert cli("serve", link).is_error(2, "links to gone")
    assert cli("serve", pipe).is_error(2, "not a regular file")
    assert cli("serve", "owner/repo").is_error(2, "-hf owner/repo")


def test_no_read_permission(cli, monkeypatch):
    def refuse(*_):  # root may read anything, so the mode alone would not do
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(files, "open", refuse, raising=False)
    assert cli("serve", TINY).is_error(2, "Permission denied")


def test_other_kinds_of_gguf(cli, tmp_path):
    weight = Tensor("double_blocks.0.weight", (32, 32), GGMLQuantizationType.F16)
    image = write_file(tmp_path / "flux.gguf", {"general.architecture": "flux"}, [weight])
    vocabulary = write_file(tmp_path / "vocab.gguf", {"general.architecture": "llama"}, [])
    assert cli("serve", image).is_error(2, "not a language model")
    assert cli("serve", vocabulary).is_error(2, "only a vocabulary")
    assert cli("serve", zoo("tiny-swa-mmproj")).is_error(2, "--mmproj")
    assert cli("serve", zoo("tiny-dense-lora")).is_error(2, "--lora")
    assert cli("serve", TINY, "--mmproj", TINY).is_error(2, "not a projector")
    assert cli("serve", TINY, "--lora", TINY).is_error(2, "not a LoRA")


def test_a_name_stays_text(cli, tmp_path):
    path = tmp_path / "named.gguf"
    path.write_bytes(Path(TINY).read_bytes().replace(b"Tiny Dense", b"[/b]\x1b[2J\xff\n"))
    assert cli("explain", path).out.startswith("[/b]\\x1b[2J\ufffd\\n (Q4_K_M): ")


def test_parts_that_shard_names_in_another_folder(cli, tmp_path):
    """The plan is that of the same files side by side, which the tests hold against the server."""
    first, second = (zoo(f"llama-3.3-70b-split-0000{n}-of-00002") for n in (1, 2))
    here = support.link(tmp_path / "a" / Path(first).name, first)
    there = support.link(tmp_path / "b/rest.gguf", second)
    assert plan_of(cli, here, "--shard", there) == plan_of(cli, first)
    assert plan_of(cli, first, "--ple", second) == plan_of(cli, first)
    assert cli("explain", here, "--shard", "gone.gguf").is_error(2, "gone.gguf does not exist")


def test_a_decision_model_gets_no_prompt_cache(cli, debian, tmp_path):
    model = archs.llama("Judge", Vocab("gpt2", 512, merges=64), Dims(2, 256, 256, 4, 4, 64, 4096))
    model.metadata["tokenizer.chat_template.systemone"] = "{{ question }}"
    (path,) = model.set({"decision.type": "openjev"}).write(tmp_path / "judge.gguf")
    with support.serving([debian, "-m", path, "-lv", "4"], tmp_path) as served:
        assert served.started(), served.log.read_text(errors="replace")[-500:]
        line = "decision model: prompt cache disabled"  # the log may lag behind /health
        support.wait_for(lambda: line in served.log.read_text(errors="replace"))
    assert cli("flags", path, "--server", debian, "--json").value("--cache-ram") == "0"
