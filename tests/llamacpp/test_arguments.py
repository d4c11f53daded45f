"""Arguments as users really type them."""

import contextlib
import re
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafit.cli.options import ARITIES, BY_NAME
from llamafit.errors import InputError
from llamafit.llamacpp.argument_sources import read_arguments
from llamafit.llamacpp.arguments import to_settings
from llamafit.llamacpp.command_line import split_line, usual_arity
from llamafit.llamacpp.help_text import parse_help
from llamafit.llamacpp.newest_build import newest_build
from llamafit.llamacpp.settings import BY_FLAG, MODEL_SOURCES, SETTINGS, Settings
from tests import support

MODEL = support.zoo("tiny-moe")


@pytest.fixture
def line(cli):
    return lambda text: cli("flags", "--gpu", "8G", *shlex.split(text.replace("MODEL", MODEL)))


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("MODEL --ctx-size=32768", "--ctx-size 32768"),
        ("MODEL -c 32k", "-c 32768"),
        ("MODEL --ctx_size 4096", "--ctx-size 4096"),
        ("-c 1024 --jinja MODEL -c 2048", "-c 1024 --jinja -c 2048"),
        ("--port 1 -m MODEL -ncmoe 3", "--port 1 -ncmoe 3"),
        ("MODEL -- --seed -1 --temp -0.5", "--seed -1 --temp -0.5"),
        ("MODEL --alias --json -ctk Q8_0", "--alias --json -ctk q8_0"),
        ("-fa MODEL", "-fa on"),
        ("MODEL -lm MMAP -lm mlock", "-lm mmap -lm mlock"),
        ("MODEL --cache-ram 1,5G", "--cache-ram 1536"),
        ("MODEL -ngl -5 -ctxcp -1 -cram -2", "-ngl all -ctxcp 0 -cram -1"),
        ("MODEL -ub 0 -fitt 1G --spec-default", "-ub 0 -fitt 1G --spec-default"),
        ("MODEL --new-flag 'a b' --new-switch", "--new-flag 'a b' --new-switch"),
    ],
)
def test_what_reaches_the_server(line, typed, passed):
    expected = ["-m", MODEL, *shlex.split(passed)]
    assert line(typed).out.splitlines()[: len(expected)] == expected


@pytest.mark.parametrize(
    ("typed", "phrases"),
    [
        ("-c abc", ["-c", "32k"]),
        ("-c -5", ["-c", "number of tokens"]),
        ("-c", ["-c needs a value"]),
        ("-ctk q3", ["-ctk", "q8_0"]),
        ("-ngl most", ["-ngl", "all or auto"]),
        ("-np 0", ["-np", "1 to 256"]),
        ("-ot '(=CPU'", ["-ot", "regular expression"]),
        ("-ot exps=CUDA7", ["-ot", "CUDA0, CPU"]),
        ("-ot '(?P<a>1)=CPU'", ["-ot", "regular expression"]),
        ("-ctv q8_0 -fa off", ["-ctv", "-fa on"]),
        ("--jinja=true", ["--jinja takes no value"]),
        ("-dev CUDA7", ["--device", "CUDA0, none"]),
        ("--ram 16", ["--ram", "24G"]),
        ("--gpu tpu:8G", ["--gpu", "vulkan"]),
        ("--vram 1G,2G", ["--vram", "2 values"]),
        ("--lora ''", ["path is empty"]),
        ("other.gguf", ["second model"]),
        ("-sm tensor -fa off", ["-sm tensor", "-fa on"]),
        ("--gpt-oss-20b-default", ["preset", "llamafit serve"]),
    ],
)
def test_nonsense_names_the_flag_and_what_it_takes(line, typed, phrases):
    assert line(f"MODEL {typed}").is_error(2, *phrases)


def test_the_line_beats_variables_which_beat_the_config_file(line, monkeypatch, tmp_path):
    (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
    config.write_text("[*]\nctx-size = 1024 ; short\nctk = q8_0\nhost = ::\n[other]\nnp = 9\n")
    assert line("MODEL --json").json["context"] == 1024
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "2048")
    monkeypatch.setenv("LLAMA_ARG_MODEL", MODEL)
    result = line("--json")
    assert result.json["context"] == 2048 and not {"-c", "--host"} & set(result.json["argv"])
    assert (result.value("-ctv"), result.value("-np")) == ("q8_0", "1")
    assert line("-c 3072 --json").json["context"] == 3072


def test_a_variable_that_the_server_would_misread_moves_to_the_line(line, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "8k")
    assert line("MODEL --json").json["unset"] == ["LLAMA_ARG_CTX_SIZE"]
    if sys.platform != "win32":
        assert line("MODEL --dry-run").out.startswith("env -u LLAMA_ARG_CTX_SIZE llama-server ")
    assert line("MODEL --json").value("-c") == "8192"


def test_own_options_have_variables(cli, monkeypatch):
    monkeypatch.setenv("LLAMAFIT_GPU", "8G,vulkan:4G")
    monkeypatch.setenv("LLAMAFIT_JSON", "1")
    assert [pool["name"] for pool in cli("devices").json["pools"]] == ["CUDA0", "Vulkan0", "host"]
    assert cli("serve", MODEL, "--gpu", "8G").is_error(2, "pretend", "--vram")
    monkeypatch.setenv("LLAMAFIT_RAM", "lots")
    assert cli("devices").is_error(2, "LLAMAFIT_RAM")


@pytest.mark.parametrize("build", support.BUILDS)
def test_every_alias_that_a_build_lists_is_known(lab, build):
    build = parse_help(text := support.help_text(build))
    for entry in text.splitlines():
        names = [word for word in entry.replace(",", " ").split()[:6] if word in build.arities]
        if entry.startswith("-") and names and names[0] in BY_FLAG:
            listed = re.match(r"(?:-[\w.-]+,\s+)*-[\w.-]+", entry)[0]
            assert set(listed.replace(",", " ").split()) <= BY_FLAG.keys()
    assert not ARITIES.keys() & build.arities.keys() - {"-h", "--help"}


WORDS = st.sampled_from([*BY_FLAG, *ARITIES, "--", "-1", "0", "1,1", "32k", "a=CPU", "", "8G"])


@given(st.lists(WORDS | st.text(max_size=6) | st.builds("{}={}".format, WORDS, WORDS), max_size=6))
def test_any_line_is_read_or_refused(words):
    with contextlib.suppress(InputError):
        line = split_line(words, ARITIES, newest_build())
        for name, *texts in line.own:
            if texts and name in BY_NAME:
                BY_NAME[name].read(texts, name)
        read = to_settings(arguments := read_arguments(line, newest_build(), {}))
        # What the server is given means the same as what was typed.
        known = [word for argument in arguments if argument.row for word in argument.words]
        assert vars(to_settings(support.arguments(known))) == vars(read)


VALUES = st.sampled_from(
    re.split(" ", "0 1 2 3 999 -1 2147483647 1,1 0,1 q8_0 f32 on off none row CUDA1 .=CPU")
)
SHAPING = [
    name
    for flag in SETTINGS
    if flag.target not in MODEL_SOURCES
    for name in flag.flags[:1] + flag.off_flags[:1]
    if "url" not in flag.name and flag.target != Settings.hf_repo_draft
]


@settings(max_examples=settings().max_examples // 4)  # each example is a whole `explain`
@given(
    st.lists(st.tuples(st.sampled_from(SHAPING), VALUES), max_size=3),
    st.sampled_from(["tiny-moe", "tiny-swa", "tiny-hybrid"]),
)
def test_any_flags_give_an_explanation_or_a_short_error(cli, pairs, name):
    words = [word for flag, value in pairs for word in (flag, value)[: 1 + usual_arity(flag)]]
    result = cli("explain", support.zoo(name), "--gpu", "1G,2G", *words)
    assert result.status in (0, 3) and "GiB" in result.out or result.is_error(2)


@pytest.mark.parametrize("typed", ["-ts 3,1", "-fitt 512,512", "-ts 1,1 -dev none"])
def test_a_line_for_more_cards_still_runs(line, typed):
    result = line(f"MODEL {typed}")
    assert result.status == 0 and "Those that have no GPU are ignored" in result.err


def test_a_command_that_needs_a_model_says_how_to_name_one(cli):
    assert cli("check", "-c", "8k").is_error(2, "no model is named", "llamafit list")


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize("build", ["cpu-9222", "debian"])
def test_a_named_projector_is_planned_where_no_mmproj_does_not_drop_it(cli, build):
    """A file that is missing shows who opens it: the server names it, and llamafit refuses."""
    words = ["-m", support.zoo("tiny-swa"), "-c", "256", "-mm", "gone.gguf", "--no-mmproj"]
    argv = [support.server(build), *words, "--port", str(support.free_port())]
    with subprocess.Popen(argv, stderr=subprocess.STDOUT, stdout=subprocess.PIPE) as server:
        try:
            said = next(text for text in server.stdout if re.search(rb"gone|model loaded", text))
        finally:
            server.kill()
    planned = cli("flags", *words, "--server", argv[0], "--no-probe")
    assert ("gone.gguf" in planned.err) == (b"gone" in said)
