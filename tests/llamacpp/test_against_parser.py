"""What the real server accepts, llamafit accepts, and reads as the server does."""

import os
import random
import subprocess

import pytest

from tests import support

TINY = support.zoo("tiny-dense")
SEED, CASES = 22, 100
FLAGS = """
    -c -b -ub -np -ngl -ts -mg -t -tb -fa -ctk -ctv -sm -dev -cram -ctxcp -fitt -fitc -fit -ncmoe
    -lv --cache-reuse --image-max-tokens --spec-draft-n-max --kv-unified-per-slot --load-mode
    --pooling
"""
NUMBERS = ["0", "1", "2", "64", "99", "256", "1024", "-1", "-2"]
SPELLINGS = ["{}", "{}.0", "{}.5", "{0},{0}", "{0}/{0}", "+{}", "0{}", " {}", "{} ", "{}x", "{}e1"]
WORDS = ["on", "off", "auto", "all", "none", "true", "yes", "no", "q8_0", "f16", "layer", "mmap"]


def parses(server, *words, variables=None):
    argv, environment = [server, *words, "--version"], os.environ | (variables or {})
    return subprocess.run(argv, env=environment, capture_output=True).returncode == 0


def starts(server, folder, *words):
    with support.serving([server, "-m", TINY, *words], folder) as served:
        return served.started()


def accepted_lines(server):
    chance, found = random.Random(SEED), 0
    while found < CASES:
        number = chance.choice(SPELLINGS).format(chance.choice(NUMBERS))
        words = chance.choice(FLAGS.split()), chance.choice([number, number, chance.choice(WORDS)])
        if parses(server, *words):
            found += 1
            yield words


def test_a_value_is_refused_only_if_the_server_cannot_start_with_it(cli, debian, tmp_path):
    faults = []
    for words in accepted_lines(debian):
        result = cli("flags", TINY, *words, "--server", debian, "--no-probe")
        if result.status == 0 and not parses(debian, *result.out.splitlines()):
            faults.append((words, result.out))
        if result.status != 0 and starts(debian, tmp_path, *words):
            faults.append((words, result.err))
    assert faults == []


def test_numbers_are_planned_as_the_server_reads_them(cli, debian, tmp_path):
    line = "-c", "1024.0", "-np", "2,3", "-ngl", "100,100", "-t", "1.9"
    with support.serving([debian, "-m", TINY, *line], tmp_path) as served:
        assert served.started()
        props = served.call("/props")
    result = cli("flags", TINY, *line, "--server", debian, "--json")
    assert result.value("-np") == str(props["total_slots"])
    slot_context = props["default_generation_settings"]["n_ctx"]
    assert result.json["context"] == slot_context * props["total_slots"]
    assert "-ngl 100,100 is read as -ngl 100." in result.json["warnings"]


@pytest.mark.parametrize("word", ["no", "yes", "1", "0"])
def test_a_switch_in_a_variable_is_planned_as_the_server_reads_it(
    cli, debian, tmp_path, monkeypatch, word
):
    model = support.zoo("tiny-swa")

    def cache_bytes(*more):
        (pool,) = cli("flags", model, "-c", "8k", *more, "--server", debian, "--json").json["pools"]
        return next(item["bytes"] for item in pool["items"] if item["kind"] == "kv")

    full_bytes = cache_bytes("--swa-full")
    monkeypatch.setenv("LLAMA_ARG_SWA_FULL", word)
    with support.serving([debian, "-m", model, "-c", "8192", "-lv", "4"], tmp_path) as served:
        assert served.started()
        is_on = "using full-size SWA cache" in served.log.read_text(errors="replace")
    assert is_on == (word == "1") == (cache_bytes() == full_bytes)


@pytest.mark.parametrize("word", ["no", "yes"])
def test_a_word_that_the_server_refuses_moves_to_the_line(cli, debian, monkeypatch, word):
    assert not parses(debian, variables={"LLAMA_ARG_KV_OFFLOAD": word})
    monkeypatch.setenv("LLAMA_ARG_KV_OFFLOAD", word)
    plan = cli("flags", TINY, "--server", debian, "--json").json
    assert plan["unset"] == ["LLAMA_ARG_KV_OFFLOAD"]
    assert bool({"-nkvo", "--no-kv-offload"} & set(plan["argv"])) == (word == "no")


def test_a_device_that_is_named_twice(debian, tmp_path):
    cards = support.on_cards(support.RTX_3060)
    for start in ([debian], [*support.LLAMAFIT, "serve", "--server", debian]):
        line = [*cards, *start, "-m", TINY, "-c", "512", "-dev", "CUDA0,CUDA0"]
        with support.serving(line, tmp_path) as served:
            assert served.answers()


@pytest.mark.parametrize(
    ("old", "mode"),
    [
        ("--no-mmap", "none"),
        ("--mmap", "mmap"),
        ("--mlock", "mmap+mlock"),
        ("--no-mmap --mlock", "mlock"),
    ],
)
def test_flags_that_the_build_dropped_are_translated(cli, debian, old, mode):
    assert not parses(debian, *old.split())
    result = cli("flags", TINY, *old.split(), "--server", debian, "--json")
    assert result.value("--load-mode") == mode and parses(debian, *result.json["argv"][1:])
    assert f"no longer has {old}, so it gets --load-mode {mode}." in result.json["warnings"][-1]


def test_a_build_that_has_them_gets_them(cli, lab):
    result = cli("flags", TINY, "--no-mmap", "--server", support.server("cpu-9222"), "--json")
    assert "--no-mmap" in result.json["argv"] and not result.json["warnings"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[*]\ntemp = 0.5\nctx-size = \u00a0512\n", "`ctx-size` in line 3"),
        ("[*]\ntop-k\u00a0= 5\n", "line 2"),
        ("[*]\n\ntop-k = many\n", "`top-k` in line 3"),
        ("\ufeff[*]\ntemp = 0.5\n", "line 1"),
    ],
)
def test_a_broken_config_file_is_named_with_its_line(cli, debian, tmp_path, text, cause):
    (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
    config.write_text(text, "utf-8")
    assert not parses(debian)
    assert cli("flags", TINY, "--server", debian).is_error(2, str(config), cause)


@pytest.mark.parametrize(
    ("flag", "given", "read"),
    [("-ts", "1:1", "1"), ("-ts", "1.5 1", "1.5"), ("-c", "32.000", "32")],
)
def test_a_warning_says_what_is_left_of_a_number(cli, debian, flag, given, read):
    assert parses(debian, flag, given)
    result = cli("flags", TINY, flag, given, "--server", debian, "--json")
    assert f"{flag} {given} is read as {flag} {read}." in result.json["warnings"]


def test_that_warning_has_no_secret(cli, debian):
    result = cli("explain", TINY, "-ts", "1 --api-key hunter2", "--server", debian, "--json")
    assert result.status == 0 and "hunter2" not in result.out + result.err


def test_a_rule_for_an_unused_card_fails_only_if_it_matches(debian, tmp_path):
    cards = support.on_cards(*["RTX 3060:12288:8.6"] * 2)
    for block, starts in (("70", True), ("0", False)):
        line = ["-m", TINY, "-c", "512", "-dev", "CUDA0", "-ot", rf"blk\.{block}\.ffn=CUDA1"]
        with support.serving([*cards, debian, *line], tmp_path) as served:
            assert served.started() == starts
        ours = support.run("flags", *line, "--server", debian, before=cards)
        assert ours.returncode == (0 if starts else 2)
