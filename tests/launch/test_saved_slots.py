"""What --slot-save-path saved loads again, whatever memory is free at the next start."""

import struct

import pytest

from llamafit.llamacpp.settings import Settings
from llamafit.planner.decisions import solve
from tests import stored_builds, support
from tests.support import zoo


@pytest.mark.parametrize("context", [["-c", "24k"], []], ids=["given", "automatic"])
@pytest.mark.usefixtures("lab")
def test_a_full_slot_is_restored_beside_a_browser(tmp_path, context):
    """With less memory free, another plan would take q8_0 or a shorter context."""

    def serving(card):
        argv = [*support.on_cards(card), *support.LLAMAFIT, "serve", zoo("tiny-dense"), *context]
        argv += ["--server", support.server("debian"), "--slot-save-path", tmp_path]
        return support.serving([*argv, "--cache-ram", "0"], tmp_path)

    with serving("A:1800:8.6") as first:
        assert first.started(), first.log.read_text()
        tokens = first.call("/props")["default_generation_settings"]["n_ctx"] - 16
        first.call("/completion", {"prompt": [50] * tokens, "n_predict": 1})
        saved = first.call("/slots/0?action=save", {"filename": "chat"})["n_saved"]
    with serving("A:1800:8.6:used=700") as second:
        assert second.started(), second.log.read_text()
        assert second.call("/slots/0?action=restore", {"filename": "chat"})["n_restored"] == saved
    (tmp_path / "chat").unlink()


def test_a_busy_card_gets_a_shorter_context_that_holds_what_was_saved(cli, stored_server, tmp_path):
    def plan(free_mib):
        server = stored_server(devices=[f"CUDA0: RTX 3090 (24576 MiB, {free_mib} MiB free)"])
        line = "--server", server, "--slot-save-path", tmp_path, "--no-probe", "--ram", "32G"
        return cli("flags", zoo("llama-3.1-8b"), *line, "--json")

    usual, busy = plan(24000).json["context"], plan(12000)
    assert busy.json["context"] < 60000 < usual and not busy.json["spilled"]
    assert f"usual context of {usual:,}" in str(busy.warnings)
    (tmp_path / "chat").write_bytes(struct.pack("<4sII", b"qsgg", 4, 60004))  # as 11669 starts it
    assert 60000 < plan(12000).json["context"] < 62000


def test_an_earlier_build_keeps_the_micro_batch_of_a_sliding_window():
    """Before build 9479 a file has the window's whole cache, which is as large as -ub makes it."""

    def ubatch(flags):
        build = stored_builds.capabilities("cuda-7880")
        plan = solve(support.inputs("gpt-oss-120b", support.machine(24, ram_gib=96), flags, build))
        return {d.setting: d.value for d in plan.decisions}.get(Settings.ubatch_size)

    assert ubatch("-c 32k") and not ubatch("-c 32k --slot-save-path slots")
