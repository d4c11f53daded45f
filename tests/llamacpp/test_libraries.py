import os
import sysconfig
from pathlib import Path

import pytest

from llamafit.llamacpp import build
from llamafit.llamacpp.libraries import find_libraries
from tests import support


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Reads a server whose program is never run."""
    monkeypatch.setattr(build, "_help", lambda *_: "")
    monkeypatch.setattr(build, "_version", lambda *_: "")
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "x86_64-linux-gnu")
    program = write(tmp_path / "bin/llama-server", "program")
    environment = {"LD_LIBRARY_PATH": str(tmp_path / "elsewhere")}
    return lambda: build.read_server(str(program), environment)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "name",
    [
        "bin/llama-common.dll",
        "bin/libmtmd.0.dylib",
        "lib/libllama-common.so.0.7.0",
        "lib/libllama-server-impl.so",
        "lib64/libllama.so.0",
        "lib64/libmtmd.so",
        "lib/x86_64-linux-gnu/llama/libllama-common.so.0",
        "lib/x86_64-linux-gnu/ggml/backends0/libggml-cuda.so",
        "elsewhere/libggml-base.so",
    ],
)
def test_a_replaced_library_changes_the_stamp(read, tmp_path, name):
    write(tmp_path / name, "old")
    before = read().stamp
    write(tmp_path / name, "a newer one")
    assert read().stamp != before


def test_a_model_beside_the_server_does_not(read, tmp_path):
    before = read().stamp
    write(tmp_path / "bin/llama-3.1-8b.gguf", "GGUF")
    assert read().stamp == before


def test_the_key_of_tuned_flags_is_that_of_release_0_3_0(read, tmp_path):
    write(tmp_path / "lib/libmtmd.so", "")
    files = tmp_path / "bin/llama-server", write(tmp_path / "lib/libllama.so", "")
    stamps = [(str(f.resolve()), (s := f.stat()).st_ino, s.st_size, s.st_mtime_ns) for f in files]
    assert read().speed_stamp == (stamps, None)


def test_every_library_that_the_server_loads_is_found(debian, tmp_path):
    with support.serving([debian, "-m", support.zoo("tiny-dense")], tmp_path) as served:
        assert served.started()
        maps = Path(f"/proc/{served.process.pid}/maps").read_text()
    paths = {Path(line.split()[-1]) for line in maps.splitlines() if ".so" in line}
    loaded = {str(path) for path in paths if any(w in path.name for w in ("llama", "ggml", "mtmd"))}
    assert any("libllama-common" in path for path in loaded)
    assert loaded <= set(map(os.path.realpath, find_libraries(debian, {})))
