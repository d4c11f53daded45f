"""A busy card: the programs that hold it are named, with what closing them would gain."""

import os
import re
from dataclasses import replace

import psutil
import pytest
from msgspec import structs

from llamafit.hardware import detect, linux, programs, windows
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import NvmlCard
from llamafit.units import GIB, KIB, MIB
from tests import support
from tests.support import zoo

IDLE = NvmlCard("NVIDIA GeForce RTX 3060", "GPU-0", 12288 * MIB, 11900 * MIB, (8, 6), 360.0)
NAMES = {11: "firefox", 12: "firefox", 20: "python", 30: "Xorg", 40: "a\x1b[2Jb"}
LINE = ("explain", zoo("llama-3.1-8b"), "-c", "32k")


@pytest.fixture
def hold(cli, monkeypatch):
    monkeypatch.setattr(programs, "_name_of", lambda pid: NAMES.get(pid, ""))
    monkeypatch.setattr(programs.sys, "platform", "linux")

    def use(mib_by_pid, unnamed_mib=0):
        held = tuple((pid, mib * MIB) for pid, mib in mib_by_pid.items())
        free_bytes = IDLE.free_bytes - sum(size for _, size in held) - unnamed_mib * MIB
        cards = [replace(IDLE, free_bytes=free_bytes, process_bytes=held)]
        for module in (detect, programs):
            monkeypatch.setattr(module, "read_cards", lambda: cards)

    return use


def hint(result):
    return next((text for text in result.json["warnings"] if "is held by" in text), "")


def test_the_gain_is_that_of_the_plan_after_closing_them(cli, hold):
    hold({11: 600, 12: 400, 20: 5000, 30: 300})
    busy = cli(*LINE, "--json")
    assert "5.9 GiB of CUDA0 is held by python (PID 20) and firefox (2 processes)." in hint(busy)
    hold({30: 300})
    idle = cli(*LINE, "--json")
    gain = idle.json["speed"]["generation_tps"] / busy.json["speed"]["generation_tps"]
    assert f"would give: replies {gain:.1f} times as fast" in hint(busy)
    assert not hint(idle)


def test_a_refusal_names_them(cli, hold):
    hold({20: 11800})
    refusal = cli(*LINE, "--gpu-only", "--json").json["refusal"]
    assert "python (PID 20). Closing it would let the model fit." in refusal


def test_programs_that_the_system_does_not_name(cli, hold):
    hold({}, unnamed_mib=6000)
    assert re.match(r"About (5\.\d|6\.0) GiB of CUDA0 is held by other", hint(cli(*LINE, "--json")))
    hold({99: 6000})
    assert "held by PID 99." in hint(cli(*LINE, "--json"))


def test_nothing_is_said_where_closing_gains_nothing(cli, hold):
    hold({11: 1000})
    assert not hint(cli(*LINE, "--json"))
    hold({30: 6000})  # the desktop
    assert not hint(cli(*LINE, "--json"))
    hold({20: 6000})
    assert not hint(cli(*LINE, "--vram", "5G", "--json"))


def test_a_programs_name_stays_text_and_out_of_the_machine_file(cli, hold):
    hold({40: 6000})
    assert "a\\x1b[2Jb (PID 40)" in cli(*LINE).out
    assert "[2Jb" not in cli("devices", "--json").out


def test_a_real_process_on_a_simulated_card(debian, tmp_path):
    ledger = tmp_path / "ledger.json"
    other = [debian, "-m", zoo("llama-3.1-8b"), "-c", "8192", "--no-warmup"]
    cards = support.on_cards(support.RTX_3060, ledger=ledger)
    with support.serving([*cards, *other], tmp_path) as served:
        assert served.started()
        shown = support.run(*LINE, "--server", debian, before=support.joining(ledger)).stdout
    assert f"is held by llama-server (PID {served.process.pid}). Closing it would give: " in shown


@support.not_on_windows("it makes symbolic links to devices")
def test_linux_reports_each_client_of_a_radeon_or_an_arc_once(tmp_path):
    def opened(pid, descriptor, client, vram, address="0000:03:00.0", path="/dev/dri/renderD128"):
        support.link(tmp_path / f"proc/{pid}/fd/{descriptor}", path)
        (folder := tmp_path / f"proc/{pid}/fdinfo").mkdir(exist_ok=True)
        lines = ["pos:\t0", f"drm-client-id:\t{client}", f"drm-pdev:\t{address}", vram]
        (folder / str(descriptor)).write_text("\n".join([*lines, "drm-resident-gtt:\t192 KiB"]))

    opened(5, 3, 1, "drm-memory-vram:\t2048 KiB")
    opened(5, 4, 1, "drm-memory-vram:\t2048 KiB")
    opened(5, 6, 2, "drm-resident-vram:\t3 MiB")
    opened(6, 3, 3, "drm-resident-vram0:\t23992 KiB")
    opened(7, 3, 4, "drm-memory-vram:\t9 MiB", address="0000:04:00.0")
    opened(8, 3, 5, "drm-memory-vram:\t9 MiB", path="/etc/hosts")
    assert linux.vram_bytes_by_pid("0000:03:00.0", tmp_path) == {5: 5 * MIB, 6: 23992 * KIB}


def test_windows_reports_them_for_the_only_card(monkeypatch):
    own = f"pid_{os.getpid()}_luid_0x0_0x"
    values = [(f"{own}A_phys_0", 3 * GIB), (f"{own}B_phys_0", 100 * MIB), ("_Total", 4 * GIB)]
    monkeypatch.setattr(windows, "_counter_values", lambda path: values)
    monkeypatch.setattr(programs.sys, "platform", "win32")
    card, second = (Device(f"Vulkan{index}", "", 8 * GIB, 4 * GIB) for index in (0, 1))
    expected = (psutil.Process().name(), (os.getpid(),), 3 * GIB)
    assert programs.programs_on(card, [card, structs.replace(second, integrated=True)], ()) == [
        expected
    ]
    assert programs.programs_on(card, [card, second], ()) is None


def test_the_other_screens_name_them_too_and_blame_no_model(cli, hold, stored_server, tmp_path):
    hold({20: 8000})
    assert "Closing it would make room for a dense model of 14B." in cli("explain").out
    support.link(tmp_path / "m/a.gguf", zoo("llama-3.1-8b"))
    assert "held by python (PID 20)" in cli("explain", "--models-dir", tmp_path / "m").out
    assert "smaller model" not in (shown := cli(*LINE).out) and "IQ2" not in shown
