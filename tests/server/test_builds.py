"""Every build in its own build, and builds that are broken."""

import contextlib
import os
import re
import signal
import sys

import pytest

from llamafit.server import build, process
from tests import support
from tests.support import LLAMAFIT, zoo

pytestmark = pytest.mark.usefixtures("lab")


def serve(name, build, *flags):
    return [*LLAMAFIT, "serve", zoo(name), "--server", support.server(build), *flags]


@pytest.mark.parametrize("name", support.BUILDS)
@pytest.mark.parametrize("flags", [[], ["-np", "1"]])
def test_a_tiny_model_is_served_on_each_build(tmp_path, name, flags):
    cards = support.on_cards(support.RTX_3060) if name.startswith("cuda") else []
    with support.serving(
        [*cards, *serve("tiny-swa", name, "-c", "2k", *flags)], tmp_path
    ) as served:
        assert served.answers()
        props, log = served.call("/props"), served.log.read_text()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert props["total_slots"] == (1 if flags or name == "cpu-6441" else 4)
    assert ("too old for a probe" in log and "margin is widened" in log) == (name == "cpu-6441")
    assert log.count("Warning:") == (name == "cpu-6441")


@pytest.mark.parametrize("name", ["cpu-8646", "cpu-9222"])
def test_two_software_vulkan_devices(tmp_path, monkeypatch, name):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0,0")
    if "Vulkan1" not in build.read_server(support.server(name), os.environ).list_devices(None):
        pytest.skip("needs Mesa's software Vulkan driver")
    flags = "-c", "8k", "--vram", "1000M", "-lv", "4", "--no-warmup"
    with support.serving(serve("tiny-dense", name, *flags), tmp_path) as served:
        assert served.answers()
        log = served.log.read_text()
    assert "all 9 layers on 2 GPUs" in log
    assert set(re.findall(r"(Vulkan\d) KV buffer", log)) == {"Vulkan0", "Vulkan1"}


def test_addons_load_for_real(tmp_path):
    for name, *flags in (
        ("tiny-dense", "--lora", zoo("tiny-dense-lora"), "-md", zoo("tiny-dense")),
        ("tiny-swa", "--mmproj", zoo("tiny-swa-mmproj")),
    ):
        with support.serving(serve(name, "cpu-9222", "-c", "2k", *flags), tmp_path) as served:
            assert served.answers()


# The newest builds have --load-mode in place of the mmap flags, and --n-cpu-ffn.
NEWEST_HELP = """$real --help | grep -vE '^(--mmap|--mlock|-dio)'
printf '%-40s%s\\n' '-lm,   --load-mode MODE' 'how to load' '-ncffn, --n-cpu-ffn N' 'FFN on the CPU'
exit"""


def test_the_newest_dialect(cli, script, tmp_path):
    card = "CUDA0: NVIDIA GeForce RTX 4090 (24000 MiB, 23000 MiB free)"
    seen = tmp_path / "probe-arguments"
    server = script(devices=[card], help=NEWEST_HELP, probe=f'echo "$@" >{seen}; exit 1')
    flags = "--server", server, "-c", "32k", "-np", "4", "-kvu", "--ctx-checkpoints", "2", "--json"
    result = cli("flags", zoo("gemma-3-12b"), *flags)
    card, host = ({i["kind"]: i["bytes"] >> 20 for i in p["items"]} for p in result.json["pools"])
    # What such a build logs: 157 MiB of compute, and 320 MiB for a checkpoint.
    assert 157 - 32 <= card["compute"] <= 157 * 1.1
    assert (host["checkpoints"], host["prompt_cache"]) == (4 * 2 * 320, 8192)
    assert "--load-mode none" in seen.read_text() and "--no-mmap" not in seen.read_text()


def test_an_old_build_counts_the_output_layer_last(cli, script):
    server = script("cpu-7423", devices=["CUDA0: A card (24000 MiB, 23000 MiB free)"])
    flags = "--server", server, "--no-probe", "-c", "4k", "-ngl", "32", "--json"
    host = cli("flags", zoo("llama-3.1-8b"), *flags).json["pools"][1]
    assert "kv" not in [item["kind"] for item in host["items"]]


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        ("sleep 600", "did not answer in time"),
        ("kill -SEGV $$", "crashed"),
        ("echo 'libggml.so: cannot open shared object file'; exit 127", "libggml.so"),
        ("echo hello; exit", "does not answer --help"),
    ],
)
def test_a_broken_server(cli, script, monkeypatch, code, phrase):
    monkeypatch.setattr(build, "ANSWER_LIMIT_S", 2)
    assert cli("serve", zoo("tiny-dense"), "--server", script(help=code)).is_error(4, phrase)


def test_no_server(cli, tmp_path):
    assert cli("serve", zoo("tiny-dense")).is_error(4, "brew install")
    assert cli("serve", zoo("tiny-dense"), "--server", tmp_path / "no").is_error(
        4, "does not exist"
    )
    assert cli("serve", tmp_path / "no.gguf", "--server", tmp_path / "no").is_error(2, "no.gguf")


def test_windows_runs_a_child_and_takes_its_status(monkeypatch):
    jobs = []
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(
        process, "_kill_on_close_job", lambda pid: jobs.append(pid) or contextlib.nullcontext()
    )
    with pytest.raises(SystemExit) as end:
        process.become([sys.executable, "-c", "raise SystemExit(7)"], os.environ)
    assert end.value.code == 7 and len(jobs) == 1
