"""Downloads that are interrupted, against the stand-in hub."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from llamafit.model import download as downloads
from tests import stand_in_hub, support
from tests.stand_in_hub import file_hash
from tests.support import zoo

MODEL = Path(zoo("tiny-dense"))


@pytest.fixture
def partial(hub, download, tmp_path, monkeypatch):
    """The file of a download that was cut off at three quarters."""
    monkeypatch.setattr(downloads, "_PAUSE_S", 0)
    hub.drops_at = MODEL.stat().st_size * 3 // 4
    assert download("-hf", "lab/draft", "--quiet").is_error(1, "dropped", "where it stopped")
    assert not list((tmp_path / "hub").rglob("*.gguf"))
    (path,) = (tmp_path / "hub").rglob("*.downloadInProgress")
    assert path.stat().st_size == hub.drops_at
    hub.drops_at, hub.sent_bytes = None, 0
    return path


def is_whole(result):
    return Path(result.value("-m")).read_bytes() == MODEL.read_bytes()


def test_a_download_goes_on_where_it_stopped(hub, download, partial, tmp_path):
    killed = partial.with_name(f"{partial.stem}.0123abcd.incomplete")  # from the hub's client
    killed.write_bytes(bytes(100))
    result = download("-hf", "lab/draft")
    assert is_whole(result) and hub.sent_bytes < MODEL.stat().st_size / 2
    assert os.listdir(partial.parent) == [file_hash(MODEL)]
    assert not scan_cache_dir(tmp_path / "hub").warnings
    cached = hf_hub_download(
        "lab/draft", "draft-Q8_0.gguf", cache_dir=tmp_path / "hub", local_files_only=True
    )
    assert cached == result.value("-m")


def test_llama_server_finishes_our_download(hub, debian, partial, tmp_path):
    with support.serving([debian, "-hf", "lab/draft", "-c", "512"], tmp_path) as served:
        assert served.answers()
    assert hub.sent_bytes < MODEL.stat().st_size / 2


def test_damaged_bytes_are_fetched_again(download, partial):
    partial.write_bytes(partial.read_bytes()[:-100] + b"x" * 100)
    assert is_whole(download("-hf", "lab/draft"))


def test_a_page_in_place_of_the_file_costs_no_byte(hub, download, partial, monkeypatch):
    def send_page(handler, _):
        handler.reply(200, body=b"<html>Sign in</html>")

    size, receive = partial.stat().st_size, downloads._Transfer.run

    def receive_pages(transfer):
        monkeypatch.setattr(stand_in_hub._Handler, "send_file", send_page)
        return receive(transfer)

    monkeypatch.setattr(downloads._Transfer, "run", receive_pages)
    assert download("-hf", "lab/draft", "--quiet").is_error(1, "not a hub's")
    assert partial.stat().st_size == size


def test_a_mirror_that_ignores_ranges(hub, download, partial):
    hub.ignores_ranges = True
    assert is_whole(download("-hf", "lab/draft"))


def test_only_the_rest_needs_disk(download, partial, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=MODEL.stat().st_size // 3)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert is_whole(download("-hf", "lab/draft"))


def test_a_large_file_comes_in_ranges_with_a_link_each(hub, download, monkeypatch):
    monkeypatch.setattr(downloads, "_RANGE_BYTES", MODEL.stat().st_size // 3 + 1)
    assert is_whole(download("-hf", "lab/draft"))
    assert len([link for link in hub.links if link.range]) == 3


def test_a_system_without_links_keeps_one_copy(hub, download, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert is_whole(download("-hf", "lab/draft"))
    assert not os.listdir(tmp_path / "hub/models--lab--draft/blobs")


def test_shards_end_in_one_snapshot_though_the_repository_changed(hub, download, tmp_path):
    first, second = support.write_split_model(tmp_path)
    hub.repos["lab/split"] = {path.name: path for path in (first, second)}
    Path(download("-hf", "lab/split").value("-m")).with_name(second.name).unlink()
    hub.commit = "d" * 40
    folder = Path(download("-hf", "lab/split").value("-m")).parent
    assert sorted(os.listdir(folder)) == [first.name, second.name]


def test_a_path_that_leaves_the_repository_is_not_listed(cli, hub):
    hub.repos["lab/odd"] = {"../../m-Q4_K_M.gguf": MODEL, "/m-Q8_0.gguf": MODEL}
    assert cli("explain", "-hf", "lab/odd").is_error(2, "no GGUF")
