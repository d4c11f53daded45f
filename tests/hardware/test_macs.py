"""Macs, on stand-ins for psutil and `vm_stat`. No test here has run on one."""

from types import SimpleNamespace

import psutil
import pytest

from llamafit.hardware import detect, macos
from llamafit.hardware import ram as host
from llamafit.hardware.macos import default_metal_limit_bytes
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options
from llamafit.planner.decisions import solve
from llamafit.planner.warnings import find_warnings
from llamafit.units import GIB, MIB
from tests import stored_builds, support
from tests.support import zoo

PAGE_BYTES = 16384
VM_STAT = """Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                              {free}.
Pages active:                            1219858.
Pages inactive:                          1090018.
Pages speculative:                       129323.
Pages wired down:                        190000.
Pages purgeable:                         {purgeable}.
Pages purged:                            13169003.
File-backed pages:                       {files}.
Anonymous pages:                         328069.
Pages tag-storage free:                  2468.
"""


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Detects a Mac. Sizes are in GiB, and `unused` is what no program holds."""

    def set_up(gib, wired, unused):
        pages = {"free": 4096, "purgeable": 1024}
        text = VM_STAT.format(files=int(unused * GIB) // PAGE_BYTES - sum(pages.values()), **pages)
        memory = SimpleNamespace(total=gib * GIB, available=gib * GIB // 3, wired=int(wired * GIB))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(macos, "_run_vm_stat", lambda: text)
        monkeypatch.setattr(detect, "detect_ram", lambda: host.detect_ram(tmp_path, "darwin"))
        monkeypatch.setattr(detect, "read_cards", list)
        mib = default_metal_limit_bytes(gib * GIB) // MIB
        lister = support.Lister(f"  MTL0: Apple M2 ({mib} MiB, {mib - 1} MiB free)\n")
        return detect.detect(Options(), Settings(), lister, {})

    return set_up


def test_free_and_cached_pages_are_unused(mac):
    assert mac(48, wired=3, unused=34.5).unused_ram_bytes == 34.5 * GIB


@pytest.mark.parametrize(
    ("gib", "wired", "unused", "fits", "too_large"),
    [
        (8, 1.8, 1.9, "llama-3.2-1b", "gemma-3-12b"),
        (16, 2.8, 3.0, "gpt-oss-20b", "qwen3-32b"),
        (24, 2.95, 5.0, "gemma-4-26b-a4b", "llama-3.3-70b"),
        (64, 3.2, 25, "llama-3.3-70b", "gpt-oss-120b"),
    ],
)
def test_a_busy_mac_runs_what_metal_has_room_for(mac, gib, wired, unused, fits, too_large):
    machine = mac(gib, wired, unused)
    plan = solve(support.inputs(fits, machine))
    assert plan.fits and plan.fully_offloaded and not plan.loses_conversations
    assert 8192 <= plan.context <= 16384
    assert not solve(support.inputs(too_large, machine)).fits


def test_wishes_take_only_what_no_program_holds(mac):
    busy, idle = (solve(support.inputs("llama-3.1-8b", mac(32, 3, gib))) for gib in (14, 28))
    assert 12 * GIB < busy.host.planned_bytes <= 14 * GIB
    assert busy.context < idle.context and idle.host.planned_bytes <= 0.8 * 32 * GIB
    assert not find_warnings(busy)


def test_what_the_user_asks_for_pushes_other_programs_out(mac):
    plan = solve(support.inputs("llama-3.1-8b", mac(32, 3, 8), "-c 64k --cache-ram 9000"))
    assert plan.fits and plan.limits.cache_ram_mib == 9000
    (warning,) = find_warnings(plan)
    assert "that other programs hold" in warning


def test_wired_memory_is_not_pushed_out(mac):
    assert not solve(support.inputs("gpt-oss-20b", mac(16, wired=8, unused=4))).fits


@pytest.mark.parametrize(
    ("name", "machine", "gib"),
    [
        ("gemma-4-26b-a4b", "M4:24G", 24),
        ("llama-3.3-70b", "M4 Max:64G", 64),
        ("qwen3.8-flash-next", "DGX Spark", 128),
    ],
)
def test_a_plan_leaves_a_fifth_of_unified_memory(cli, name, machine, gib):
    plan = cli("explain", zoo(name), "--unified", machine, "--json").json
    assert plan["pools"][-1]["planned"] <= 0.8 * gib * GIB


def test_a_plan_that_leaves_macos_no_room_is_refused(cli):
    assert cli("explain", zoo("gpt-oss-120b"), "--unified", "M4 Max:64G").status == 3


def weights_by_place(plan):
    return {place: size for (place, kind), size in plan.usage.items() if kind == "weights"}


def test_a_tied_embedding_is_one_set_of_pages(mac):
    machine, size_bytes = mac(32, 3, 24), support.model("gemma-3-12b").size_bytes
    mapped = solve(support.inputs("gemma-3-12b", machine))
    copied = solve(support.inputs("gemma-3-12b", machine, "--load-mode none"))
    assert weights_by_place(mapped) == {"MTL0": size_bytes}
    assert copied.host.bytes_of("weights") > size_bytes


def test_an_older_build_gives_metal_the_whole_file(mac):
    """A log of Qwen3.5 27B at Q8_0 has 27,261 MiB on Metal, for a file of 26.62 GiB."""
    model, old = support.model("qwen3.5-27b"), stored_builds.capabilities("cpu-9222")
    machine = mac(64, 3, 50)
    assert weights_by_place(solve(support.inputs(model, machine, build=old))) == {
        "MTL0": model.size_bytes
    }
    assert weights_by_place(solve(support.inputs(model, machine)))["MTL0"] < model.size_bytes


@pytest.mark.parametrize(
    ("build", "flags", "is_copied"),
    [
        ("cpu-9222", "-ngl 20", True),
        ("cpu-9222", "-ngl 99", False),
        ("cpu-7423", "-ngl 20", False),  # its output layer is the last to be offloaded
        ("debian", "-ngl 20", False),
    ],
)
def test_an_older_build_loads_a_partial_offload_without_mmap(mac, build, flags, is_copied):
    inputs = support.inputs(
        "llama-3.1-8b", mac(32, 3, 24), flags, stored_builds.capabilities(build)
    )
    assert (
        Settings.mmap in {decision.setting for decision in solve(inputs).decisions}
    ) == is_copied


def test_the_flags_and_the_estimate_agree_on_repacking(cli):
    line = "explain", zoo("qwen3-30b-a3b"), "--unified", "M4 Max:64G", "-c", "8k", "--json"
    ours, repacked = (cli(*line, "--cpu-moe", *more).json for more in ((), ("--repack",)))
    on_cpu = cli(*line, "--cpu-moe", "--no-op-offload").json
    assert "--no-repack" in ours["argv"]
    assert "--no-repack" not in repacked["argv"] + on_cpu["argv"] + cli(*line).json["argv"]
    assert repacked["speed"]["prompt_tps"] == on_cpu["speed"]["prompt_tps"]
    assert ours["speed"]["prompt_tps"] > repacked["speed"]["prompt_tps"]


@pytest.mark.parametrize(
    ("gib", "listed_mib"),
    [
        *[(8, 5461), (16, 12124), (24, 18186), (32, 25559), (48, 38338)],
        *[(64, 53084), (128, 110100), (256, 228065), (512, 475136)],
    ],
)
def test_metals_default_limit_is_what_macs_list(gib, listed_mib):
    assert abs(default_metal_limit_bytes(gib * GIB) // MIB - listed_mib) <= 1


def test_metals_limit_is_shown_and_raising_it_is_offered(cli):
    line = "explain", support.zoo("qwen3-32b"), "-c", "8k", "--unified", "metal:24G"
    shown = cli(*line).out
    assert "Metal's limit" in shown.partition("Peak / available")[2].split("\n\n")[0]
    wired_mib = int(shown.partition("iogpu.wired_limit_mb=")[2].split()[0])
    assert wired_mib < 24 * 1024
    assert cli(*line, "--vram", f"{wired_mib}M", "--json").json["spilled"] == 0
    assert "iogpu" not in cli("explain", support.zoo("llama-3.1-8b"), "--unified", "metal:24G").out
