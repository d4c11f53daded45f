"""Every build of the lab, and builds that are broken."""

import os
import re

import pytest

from llamafit.llamacpp import build
from llamafit.llamacpp import help_text as history
from tests import support
from tests.support import LLAMAFIT, zoo


def serve(name, build, *flags):
    return [*LLAMAFIT, "serve", zoo(name), "--server", support.server(build), *flags]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, []) for name in support.BUILDS),
        *((name, ["-np", "1"]) for name in ("cpu-7423", "cpu-9222")),  # 7423 needs -kvu for it
    ],
)
@pytest.mark.usefixtures("lab")
def test_a_tiny_model_is_served_on_each_build(tmp_path, name, flags):
    cards = support.on_cards(support.RTX_3060) if name.startswith("cuda") else []
    with support.serving(
        [*cards, *serve("tiny-swa", name, "-c", "2k", "--no-mmproj", *flags)], tmp_path
    ) as served:
        assert served.answers()
        props, log = served.call("/props"), served.log.read_text()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert props["total_slots"] == 1
    assert ("too old to confirm" in log and "margin is widened" in log) == (name == "cpu-6441")
    assert log.count("Warning:") == (name == "cpu-6441")


@pytest.mark.parametrize("name", ["cpu-9222", "debian-vulkan"])
@pytest.mark.usefixtures("lab")
def test_two_vulkan_cards(tmp_path, name):
    cards = support.on_cards(*["AMD Radeon RX 7600 (RADV NAVI33):8176:vulkan"] * 2)
    flags = "-c", "8k", "-ts", "1,1", "-lv", "4", "--no-warmup"
    with support.serving([*cards, *serve("tiny-dense", name, *flags)], tmp_path) as served:
        assert served.answers()
        log = served.log.read_text()
    assert "fully offloaded to 2 × Radeon RX 7600" in log
    assert set(re.findall(r"(Vulkan\d) KV buffer", log)) == {"Vulkan0", "Vulkan1"}


@pytest.mark.usefixtures("lab")
def test_addons_load_for_real(tmp_path):
    for name, *flags in (
        ("tiny-dense", "--lora", zoo("tiny-dense-lora"), "-md", zoo("tiny-dense")),
        ("tiny-swa", "--mmproj", zoo("tiny-swa-mmproj")),
    ):
        with support.serving(serve(name, "cpu-9222", "-c", "2k", *flags), tmp_path) as served:
            assert served.answers()


@pytest.fixture
def llama(lab, tmp_path, monkeypatch, cli):
    """The official installer's one program, on PATH."""
    (path := tmp_path / "llama").write_text(
        f'#!/bin/sh\n[ "$1" = serve ] || exit 1\nshift\nexec {support.server("cpu-9222")} "$@"\n'
    )
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return path


def test_llama_serve_is_a_server(llama, tmp_path):
    argv = [*LLAMAFIT, "serve", zoo("tiny-swa"), "-c", "1k", "--no-mmproj"]
    with support.serving(argv, tmp_path) as served:
        assert served.answers()
        assert "Warning" not in served.log.read_text()


def test_llama_comes_after_llama_server_and_may_be_named(cli, llama, script):
    def program(*words):
        return cli("flags", zoo("tiny-swa"), "--no-probe", "--json", *words).json["argv"][:2]

    for name in (llama, llama.parent, "llama serve"):
        assert program("--server", name) == [str(llama), "serve"]
    assert cli("flags", zoo("tiny-swa"), "--no-probe").out.startswith("-m\n")
    server = script()
    assert program() == [str(server), "-m"]


def test_another_projects_llama_is_not_a_broken_server(cli, llama):
    llama.write_text("#!/bin/sh\necho 'usage: llama {model,stack}'; exit 2\n")
    assert cli("explain", zoo("tiny-swa")).status == 0
    assert cli("serve", zoo("tiny-swa")).is_error(4, "no llama-server on PATH")


SUMMER = {"--fit", "--no-mmap", "--checkpoint-min-step", "--sse-ping-interval"}


@pytest.mark.parametrize(
    ("flags", "version", "copy_reserved", "strict"),
    [
        (SUMMER, "version: 9700 (abc)", True, False),
        (SUMMER, "version: 9950 (abc)", True, True),
        (SUMMER, "version: 9485 (abc)", False, False),
        (SUMMER, "version: 181 (abc)", False, False),  # conda's count
        (SUMMER | {"--load-mode"}, "version: 181 (abc)", True, True),
        ({"--fit", "--spec-draft-n-max"}, "version: 9950 (abc)", False, False),  # a fork's count
        ({"--fit", "--load-mode"}, "version: 1.1.0-dev (build 12774, commit a)", True, True),
        ({"--fit", "--load-mode"}, "", True, True),
    ],
)
def test_a_number_is_believed_where_the_help_agrees(flags, version, copy_reserved, strict):
    found = history.dated_capabilities(flags, history.build_number(version))
    assert found["reserves_f16_cache_copy"] == copy_reserved
    assert found["has_strict_prompt_cache"] == strict


def test_a_forks_cache_type_is_planned_on_the_safe_side(cli, script):
    def kv_bytes(server, *flags):
        line = zoo("tiny-dense"), "--server", server, "-c", "8k", "--no-probe", "--json", *flags
        result = cli("flags", *line)
        assert result.value("-ctv") == flags[1]
        return next(i["bytes"] for i in result.json["pools"][0]["items"] if i["kind"] == "kv")

    server = script(help="$real --help | sed 's/q5_0, q5_1/&, q8_KV/'; exit")
    assert kv_bytes(server, "-ctv", "q8_KV") == kv_bytes(server, "-ctv", "f16")
    assert kv_bytes(server, "-ctv", "turbo3", "--force") == kv_bytes(server, "-ctv", "f16")
    assert cli("flags", zoo("tiny-dense"), "--server", server, "-ctv", "turbo3").is_error(
        2, "q8_KV", "--force"
    )


def test_force_passes_on_a_value_that_we_do_not_know(cli, stored_server):
    line = "serve", zoo("tiny-dense"), "--server", stored_server("cpu-9222"), "-sm", "graph"
    assert cli(*line).is_error(2, "-sm", "--force")
    result = cli(*line, "--force", "--dry-run")
    assert result.out.endswith("-sm graph\n") and "no plan" in result.err


def test_an_old_build_counts_the_output_layer_last(cli, stored_server):
    server = stored_server("cpu-7423", ["CUDA0: A card (24000 MiB, 23000 MiB free)"])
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
    monkeypatch.setattr(build, "ANSWER_LIMIT_S", 0.3 if "sleep" in code else 30)
    assert cli("serve", zoo("tiny-dense"), "--server", script(help=code)).is_error(4, phrase)


def test_no_server(cli, tmp_path):
    assert cli("serve", zoo("tiny-dense")).is_error(4, "Install llama.cpp with `")
    assert cli("serve", zoo("tiny-dense"), "--server", tmp_path / "no").is_error(
        4, "does not exist"
    )
    assert cli("serve", tmp_path / "no.gguf", "--server", tmp_path / "no").is_error(2, "no.gguf")
