"""Every screen opens with the answer, and `explain` fits on one."""

import os
import random
import re
import shlex
from collections import Counter
from math import ceil

import pytest

from llamafit.llamacpp.address import Address
from llamafit.report.words import starting_text
from tests import support
from tests.planner.random_cases import random_line
from tests.support import zoo

SEEDS = int(os.environ.get("FIGURE_SEEDS", "6"))
MACHINES = [
    *("--gpu 4060", "--gpu 3060", "--gpu 2x3090", "--gpu 4090,P40,3060", "--gpu 8x5060Ti:16G"),
    *("--gpu 'vulkan:7900 XTX'", "--gpu 6G", "--unified M2:16G", "--unified 'DGX Spark'", ""),
]
NO_PIPELINE = (zoo("llama-3.3-70b"), "--gpu", "2x3090", "-c", "18k", "-ub", "512", "-ctk", "f16")


@pytest.fixture
def screen(cli, monkeypatch):
    for name, value in {"COLUMNS": "80", "NO_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    return lambda *words: re.sub(r"\x1b\[[\d;]*m", "", cli(*words, terminal=True).out)


def height(text):
    return sum(max(ceil(len(line) / 80), 1) for line in text.splitlines())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_explain_takes_48_lines_and_says_nothing_twice(cli, screen, stored_server, seed):
    rng = random.Random(seed)
    name, flags = random_line(rng, most_settings=1)
    machine = rng.choice(MACHINES)
    machine += "" if "--unified" in machine else f" --system-ram {rng.choice([8, 32, 128])}G"
    server = stored_server(rng.choice(["debian", "cpu-9222"]))
    line = ["explain", zoo(name), *shlex.split(f"{machine} {flags}"), "--server", server]
    assert height(screen(*line)) <= 48
    parts = re.split(r"(?<=[.:]) (?=[A-Z])|\n|  ", cli(*line).out)
    sentences = [part.strip() for part in parts if len(part.split()) > 4]
    assert [text for text, count in Counter(sentences).items() if count > 1] == []


def test_a_command_that_fills_the_screen_is_left_to_details(screen):
    line = "explain", zoo("qwen3-30b-a3b"), "--gpu", "3060", "--chat-template", "x" * 4000
    assert height(shown := screen(*line)) <= 48 and "--details has the rest" in shown
    assert "x" * 4000 in screen(*line, "--details")


def test_a_router_with_many_models(screen, tmp_path):
    for index in range(16):
        support.link(tmp_path / f"m/model-{index}.gguf", zoo("tiny-dense"))
        (tmp_path / f"m/broken-{index}.gguf").write_text("<html>")
    line = "explain", "--models-dir", tmp_path / "m", "--gpu", "3090"
    assert height(screen(*line)) <= 48
    assert screen(*line, "--details").count("--fit on") == 16


def test_details_change_no_json(cli):
    line = "explain", zoo("gemma-3-12b"), "--gpu", "3060", "--json"
    assert cli(*line).json == cli(*line, "--details").json


@pytest.mark.parametrize("flags", ["", "-np 2", "--users 3:8k"])
def test_each_other_context_is_what_its_flag_gives(cli, flags):
    line = "explain", zoo("qwen3-30b-a3b"), "--gpu", "3060", *flags.split()
    row = r"^  (-c|--users) (\S+) .* ([\d,.]+)→\S+ +([\d.]+)→([\d.]+)$"
    rows = re.findall(row, cli(*line).out, re.M)
    assert 3 <= len(rows) <= 4
    for flag, value, prompt, first_reply, last_reply in rows:
        first, second = cli(*line, flag, value).out.splitlines()[:2]
        assert f"about {first_reply} tokens/s" in first and f"read at {prompt} tokens/s" in second
        assert f"With the context full, replies run at {last_reply} tokens/s" in second


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        ("-c 32k", "One request runs at a time, of up to 32,768 tokens, and others wait."),
        ("-c 140k", "One request runs at a time, of up to 131,072 tokens, and others wait."),
        ("-c 32k -np 4", "4 requests run at once, of up to 8,192 tokens each."),
        ("--users 4:8k", "4 requests run at once, of up to 8,192 tokens each."),
        (
            "-c 32k -np 8 -kvu",
            "8 requests run at once, and all of them fail if together they pass 32,768 tokens.",
        ),
        ("-c 8k --embeddings", ""),
    ],
)
def test_how_many_requests_run_at_once_and_how_long(cli, flags, sentence):
    shown = cli("explain", zoo("llama-3.1-8b"), "--gpu", "3090", *flags.split()).out
    assert shown.splitlines()[2] == sentence


def test_no_pipeline_has_its_reason_beside_it(cli, tmp_path):
    model, *machine = NO_PIPELINE
    support.link(tmp_path / "m/large.gguf", model)
    for line in (
        ["explain", model],
        ["explain", model, "--details"],
        ["explain", model, "--dry-run"],
        ["explain", "--models-dir", tmp_path / "m"],
        ["flags", model],
        ["config", "router", tmp_path / "m"],
        ["config", "llama-swap", tmp_path / "m"],
    ):
        _, out, err = cli(*line, *machine, terminal=True)
        assert "^no-pipeline$=CPU" in out and "matches no tensor on purpose" in out + err, line
    assert "on purpose" not in cli("flags", *NO_PIPELINE).err


@pytest.mark.parametrize(
    ("address", "said"),
    [
        (Address(["::1"], 80, True, "/a"), "on https://[::1]:80/a (OpenAI API at /a/v1)"),
        (Address(["0.0.0.0"], 80), "on http://127.0.0.1:80 and this machine's other addresses"),
        (Address(["/run/a.sock"], 80), "on /run/a.sock ("),
        (Address(["127.0.0.1"], 0), "on a free port"),
    ],
)
def test_the_address(address, said):
    assert said in starting_text(address)


@pytest.mark.parametrize("kind", ["model", "router", "no model"])
def test_serve_opens_with_the_answer_and_ends_with_the_address(debian, tmp_path, kind):
    model = support.link(tmp_path / "m/tiny.gguf", zoo("tiny-dense"))
    words, opening = {
        "model": (
            [model, "-c", "4k"],
            r".*\(Q4_K_M\): 4,096 tokens of context, about [\d,.]+ tokens/s",
        ),
        "router": (["--models-dir", model.parent], "A router with 1 model"),
        "no model": ([], "What this machine can run"),
    }[kind]
    port = support.free_port()
    variables = os.environ | {"LLAMA_ARG_PORT": str(port), "HF_HUB_CACHE": str(tmp_path / "hub")}
    argv = [*support.LLAMAFIT, "serve", *words, "--server", debian, "--log-disable"]
    with support.serving(argv, tmp_path, port, env=variables) as served:
        assert served.started()
        lines = served.log.read_text("utf-8").splitlines()
    assert re.match(opening, lines[0])
    assert lines[-1] == f"Starting llama-server on http://127.0.0.1:{port} (OpenAI API at /v1)"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--gpu 3060 --system-ram 32G", "on disk, and"),
        ("--gpu 3060 --system-ram 128G", "of experts are in RAM, and"),
        ("--unified M4Max:72G", "of experts run on the CPU, and"),
        ("--gpu 2x5090 --gpu 3090", "fully offloaded to 2 × RTX 5090 and the RTX 3090."),
    ],
)
def test_the_second_line_says_where_the_model_is(cli, flags, said):
    assert said in cli("explain", zoo("gpt-oss-120b"), *flags.split()).out.splitlines()[1]


def test_a_cache_in_ram_is_not_called_fully_offloaded(cli):
    shown = cli("explain", zoo("llama-3.1-8b"), "--gpu", "3090", "-nkvo").out
    assert "the cache is in RAM" in shown and "fully offloaded" not in shown
