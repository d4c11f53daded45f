"""`llamafit.plan`, as a program uses it."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

import llamafit
from llamafit.api import PlanOptions
from llamafit.options import OPTIONS
from tests.support import zoo

MODEL = zoo("llama-3.1-8b")


@pytest.mark.parametrize(("context", "fits"), [("32k", True), ("128k", False)])
def test_it_gives_what_explain_prints_and_prints_nothing(cli, capsys, context, fits):
    plan = llamafit.plan(Path(MODEL), ["-c", context], gpu=["8G"], ram="64G", gpu_only=True)
    assert capsys.readouterr() == ("", "")
    options = "--ram", "64G", "--gpu", "8G", "--gpu-only"
    printed = cli("explain", Path(MODEL), "-c", context, *options, "--json").json
    assert (plan.fits, plan.argv, plan.context) == (fits, printed["argv"], printed["context"])
    ours = plan.to_dict()
    assert len(ours.pop("suggestions")) == len(printed.pop("suggestions"))
    assert ours == printed


def test_secrets_are_only_in_the_command(cli):
    plan = llamafit.plan(MODEL, ["--api-key", "s3cret"], gpu="24G")
    assert "s3cret" in plan.argv and "s3cret" not in f"{plan} {plan.to_dict()}"


def test_variables_count_and_keywords_override_them(cli, monkeypatch):
    monkeypatch.setenv("LLAMAFIT_GPU", "8G,8G")
    assert len(llamafit.plan(MODEL).to_dict()["pools"]) == 3
    assert len(llamafit.plan(MODEL, unified="32G").to_dict()["pools"]) == 1


def test_bad_input(cli):
    with pytest.raises(llamafit.InputError, match="--ram takes"):
        llamafit.plan(MODEL, ram="64")
    with pytest.raises(llamafit.InputError, match="does not exist"):
        llamafit.plan("nothing.gguf")


@pytest.mark.parametrize(
    ("arguments", "keywords", "cause"),
    [
        ([MODEL], {"gpus": "8G"}, "gpus"),
        ([MODEL], {"vram": b"8G"}, "vram"),
        ([MODEL, "-c 32k"], {}, "list of words"),
        ([MODEL, None], {}, "list of words"),
        ([MODEL, {"-c": 512}], {}, "list of words"),
        ([MODEL, [["-c", 512]]], {}, "each of args"),
        ([7], {}, "takes a path"),
    ],
)
def test_a_wrong_argument_is_an_input_error(cli, arguments, keywords, cause):
    with pytest.raises(llamafit.InputError, match=cause):
        llamafit.plan(*arguments, **keywords)


def test_every_option_that_shapes_a_plan_is_a_keyword():
    others = {option.field for option in OPTIONS} - PlanOptions.__annotations__.keys()
    assert others == {"debug", "details", "dry_run", "json", "quiet"}


def test_the_hubs_logging_is_left_as_it_was():
    script = """import logging, huggingface_hub.utils.logging
logging.getLogger("huggingface_hub").setLevel(logging.DEBUG)
import llamafit.model.hub, llamafit.model.remote as remote
with remote.explained(""): pass
print(logging.getLogger("huggingface_hub").level)"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == logging.DEBUG


def test_a_nul_character_is_bad_input():
    with pytest.raises(llamafit.InputError, match="NUL"):
        llamafit.plan("a\0b.gguf")
