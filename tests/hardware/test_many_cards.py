"""ggml schedules 16 backends, of which one is the CPU, and -ts takes 15 values (common/arg.cpp)."""

import pytest
from msgspec import structs

from llamafit.hardware.limits import apply_limits
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options
from tests import support
from tests.support import LLAMAFIT, zoo

SIXTEEN = ["RTX 3060:4096:8.6"] * 16


def flags(cli, sizes, *more):
    cards = [word for size in sizes for word in ("--gpu", size)]
    return cli("flags", zoo("llama-3.1-8b"), "-c", "1024", *cards, *more, "--json")


def names(numbers):
    return ",".join(f"CUDA{number}" for number in numbers)


def test_the_cards_with_the_least_room_are_left_out(cli):
    result = flags(cli, ["1G", "2G", "1G", *["2G"] * 14], "-sm", "layer", "-ub", "64")
    pools = [pool["name"] for pool in result.json["pools"]]
    assert ",".join(pools[:-1]) == names([1, *range(3, 17)])
    assert any("leaves out CUDA0 and CUDA2" in warning for warning in result.warnings)


def test_given_shares_keep_their_cards(cli):
    result = flags(cli, ["4G"] * 15 + ["8G"], "-ts", ",".join(["1"] * 15))
    assert result.value("--device") == names(range(15))


def test_blas_is_a_backend_too():
    machine = structs.replace(support.machine(*[4] * 16), blas=True)
    assert len(apply_limits(machine, Options(), Settings()).devices) == 14


def test_sm_tensor_takes_sixteen_with_no_shares(cli):
    argv = flags(cli, ["4G"] * 16, "-sm", "tensor").json["argv"]
    assert "--tensor-split" not in argv and "--device" not in argv


def test_too_many_named_devices_are_refused(cli):
    assert flags(cli, ["4G"] * 16, "--device", names(range(16))).is_error(2, "over 15", "fewer")


@pytest.mark.parametrize(
    ("more", "failure"),
    [([], "GGML_SCHED_MAX_BACKENDS"), (["-ts", ",".join(["1"] * 16)], "got 16 input configs")],
)
def test_the_server_fails_on_sixteen_cards(debian, tmp_path, more, failure):
    argv = [*support.on_cards(*SIXTEEN), "env", "GGML_NO_BACKTRACE=1", debian]
    with support.serving([*argv, "-m", zoo("tiny-dense"), *more], tmp_path) as served:
        assert not served.started() and failure in served.log.read_text()


def test_a_plan_that_keeps_every_card_in_the_list_starts(debian, tmp_path):
    line = ["serve", zoo("tiny-dense"), "-c", "512", "-ts", "1,1", "--server", debian]
    with support.serving([*support.on_cards(*SIXTEEN), *LLAMAFIT, *line], tmp_path) as served:
        assert served.answers()
