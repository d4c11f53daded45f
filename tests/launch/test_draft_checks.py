"""Which lines abort is what build 11669 did on simulated cards. The lab's test asks it again."""

import signal

import pytest

from tests import support
from tests.support import LLAMAFIT, zoo

CARDS = ["RTX 3090:24576:8.6"] * 2
PAIRS = {
    "tiny": ("tiny-hybrid", "tiny-hybrid-dflash", "draft-dflash"),
    "mtp": ("tiny-hybrid", "tiny-hybrid-mtp-file", "draft-mtp"),
    "dflash": ("qwen3.5-27b", "qwen3.5-27b-dflash", "draft-dflash"),
    "dspark": ("qwen3.5-27b", "qwen3.5-27b-dspark", "draft-dspark"),
    "eagle": ("llama-3.1-8b", "llama-3.1-8b-eagle3", "draft-eagle3"),
    "gemma": ("gemma-4-26b-a4b", "gemma-4-26b-a4b-assistant", "draft-mtp"),
}
# With the tensor that the server names as it aborts.
ABORTS = {
    "tiny -ts 1,1 -devd CUDA0": "output.weight",
    "tiny -devd none": "output.weight",
    "tiny -dev CUDA1 -devd CUDA0": "output.weight",
    "tiny -sm none -mg 1 -devd CUDA0": "output.weight",
    "tiny -sm none -mg 1 -devd CUDA1,CUDA0": "output.weight",
    "tiny -ngl 1 -ts 1,1 -devd CUDA1": "output.weight",
    "tiny -ts 1,1 -devd CUDA1 -ot ^output.weight=CUDA0": "output.weight",
    "eagle -ts 1,1 -devd CUDA1 -ot token_embd=CUDA0": "token_embd.weight",
    "dflash -sm tensor -devd CUDA0": "output.weight",
    "dflash -sm tensor -devd CUDA1,CUDA0": "output.weight",
    "dflash -sm tensor -dev CUDA0 -devd CUDA0": "output.weight",
    "dspark -ts 1,1 -devd CUDA0": "output.weight",
    "dspark -sm tensor": "output.weight",
    "gemma -ts 29,2 -devd CUDA0": "layer 29",
    "gemma -ts 29,2 -devd CUDA1": "layer 28",
}
RUNS = [
    "tiny -ts 1,1 -devd CUDA1",
    "tiny -ts 1,0 -devd CUDA0",
    "tiny -ngl 0 -devd none",
    "tiny -ngl 1 -ts 1,1 -devd CUDA0",
    "tiny -sm none -mg 1 -devd CUDA0,CUDA1",
    "tiny -dev CUDA1 -devd CUDA0 -ot ^output.weight=CPU",
    "mtp -ts 1,1 -devd CUDA0",
    "eagle -ts 1,1 -devd CUDA0",
    "dflash -sm tensor -devd CUDA0,CUDA1",
    "dspark -sm tensor -ot ^output.weight=CPU",
    "gemma -ts 30,1 -devd CUDA0",
    "gemma -ts 1,1 -devd CUDA0 -nkvo",
]


def line_of(case):
    pair, *flags = case.split()
    model, draft, kind = PAIRS[pair]
    return ["-m", zoo(model), "-md", zoo(draft), "--spec-type", kind, "-c", "1024", *flags]


def flags(cli, case, *more):
    return cli("flags", *line_of(case), "--gpu", "3090", "--gpu", "3090", *more)


@pytest.mark.parametrize("case", ABORTS)
def test_a_line_that_aborts_is_refused(cli, case):
    assert flags(cli, case).is_error(2, ABORTS[case], "aborts")


@pytest.mark.parametrize("case", RUNS)
def test_a_line_that_runs_keeps_its_layers_on_the_cards(cli, case):
    result = flags(cli, case)
    assert result.status == 0
    assert "-ngl" in case or "-ngl\nall\n" in result.out


def test_force_overrules_it(cli):
    assert flags(cli, "tiny -ts 1,1 -devd CUDA0", "--force").status == 0


def test_one_card_under_sm_tensor_gets_no_devd(cli):
    assert "--device-draft" not in flags(cli, "dflash -sm tensor -dev CUDA0").out


def test_the_server_aborts_on_what_is_refused(debian, tmp_path):
    argv = [*support.on_cards(*CARDS), "env", "GGML_NO_BACKTRACE=1", debian]
    with support.serving([*argv, *line_of("tiny -ts 1,1 -devd CUDA0")], tmp_path) as served:
        assert not served.started()
        assert served.process.returncode == -signal.SIGABRT
        assert "(output.weight) in a buffer (CUDA1)" in served.log.read_text()


def test_the_draft_follows_a_weight_that_ot_moves(debian, tmp_path):
    line = line_of("tiny -ts 1,1 -ot ^output.weight=CUDA0")
    argv = [*support.on_cards(*CARDS), *LLAMAFIT, "serve", *line, "--server", debian]
    with support.serving(argv, tmp_path) as served:
        assert served.answers()
