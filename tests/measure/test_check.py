import json
import os
import signal
import subprocess
import sys
import tracemalloc

import psutil
import pytest
from msgspec import structs

from llamafit.hardware import macos, windows
from llamafit.hardware.launch_record import Setup
from llamafit.launch.record import launches, write_record
from llamafit.launch.setup import reservations_for
from llamafit.measure.check import CheckResult
from llamafit.measure.meter import MemoryMeter, PoolReading, spill_found
from llamafit.measure.server import ServerDiedError, TrialServer
from llamafit.planner.decisions import solve
from llamafit.units import MIB
from tests import support
from tests.support import zoo


def check(name, build, flags, cards=()):
    before = support.on_cards(*cards) if cards else ()
    words = zoo(name), "--server", support.server(build), *flags.split()
    return support.run("check", *words, before=before)


@pytest.mark.usefixtures("lab")
def test_the_caches_really_fill():
    """Read from /proc every 2 ms, this server peaks at 197 MiB with checkpoints alone, and at 250
    with the prompt cache alone. With both it takes 328, and 416 for a moment that `check` may miss.
    """
    flags = "-c 2k -np 2 -kvu --ctx-checkpoints 3 --cache-ram 200 --json --port 1 --api-key x"
    report = json.loads(check("tiny-swa", "cpu-9222", flags).stdout)
    (host,) = report["pools"]
    grows = sum(i["bytes"] for i in host["items"] if i["kind"] in ("checkpoints", "prompt_cache"))
    assert report["held"] and not report["untested"]
    assert 320 * MIB < report["measured"]["host"] <= host["planned"]
    assert 0.8 * grows < 416 * MIB <= host["planned"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("nomic-embed-text-v1.5", ""),
        ("gemma-3-12b", f"-c 1k -np 1 --mmproj {zoo('gemma-3-12b-mmproj')}"),
    ],
)
@pytest.mark.usefixtures("lab")
def test_embeddings_and_images(name, flags):
    result = check(name, "cuda-7880", f"{flags} --cache-ram 0", [support.RTX_3060])
    assert result.returncode == 0 and "The plan passed.\n" in result.stdout, result


@pytest.mark.parametrize(
    ("flags", "phrase"), [("-c 4k", "would have passed"), ("", "passed in a further run")]
)
@pytest.mark.usefixtures("lab")
def test_after_a_large_driver_is_caught_the_next_plan_passes(flags, phrase):
    card, flags = ["A:3000:8.9:late=900"], f"{flags} --cache-ram 0"
    result = check("llama-3.2-1b", "cuda-7880", flags, card)
    assert result.returncode == 3 and phrase in result.stdout and "--margin" in result.stdout
    report = json.loads(check("llama-3.2-1b", "cuda-7880", f"{flags} --json", card).stdout)
    (driver,) = (item for item in report["pools"][0]["items"] if item["kind"] == "driver")
    assert report["held"] and driver["source"] == "measured"
    assert 900 * MIB < driver["bytes"] < 1100 * MIB


@pytest.mark.usefixtures("lab")
def test_a_small_driver_is_remembered_for_the_same_card_and_driver_only(monkeypatch):
    def driver_mib(card):
        words = "devices", "--json", "--server", support.server("debian")
        found = json.loads(support.run(*words, before=support.on_cards(card)).stdout)
        return [round(measurement["value"] / MIB, -2) for measurement in found["measurements"]]

    card = "A:3000:8.9:late=100"
    assert "Kept for later" in check("tiny-dense", "debian", "-c 1k -cram 0", [card]).stdout
    assert driver_mib(card) == [100] and driver_mib("B:3000:8.9") == []
    monkeypatch.setenv("SIMGPU_DRIVER", "590.1")
    assert driver_mib(card) == []


@pytest.mark.usefixtures("lab")
def test_a_server_that_hangs_is_stopped(cli, monkeypatch):
    def hang(server):
        wait_until_ready(server)
        server.process.send_signal(signal.SIGSTOP)

    wait_until_ready, call = TrialServer.wait_until_ready, TrialServer.call
    monkeypatch.setattr(TrialServer, "wait_until_ready", hang)
    monkeypatch.setattr(TrialServer, "call", lambda *first: call(*first[:3], limit_s=0.1))
    result = cli("check", zoo("tiny-dense"), "--server", support.server("debian"), "--no-probe")
    assert result.status == 1 and "did not answer" in result.out
    assert not any(launch.process() for launch in launches())


@pytest.mark.usefixtures("lab")
def test_a_server_that_dies_of_something_else():
    result = check("tiny-dense", "cpu-9222", "--no-such-flag")
    assert result.returncode == 1 and "--no-such-flag" in result.stdout


@pytest.mark.usefixtures("lab")
def test_ctrl_c_stops_the_server():
    argv = [*support.LLAMAFIT, "check", zoo("tiny-dense"), "--server", support.server("cpu-9222")]
    with subprocess.Popen([*argv, "--quiet"], stderr=subprocess.PIPE) as llamafit:
        server = support.wait_for(launches)[0].process()
        listening = support.wait_for(
            lambda: [c for c in server.net_connections() if c.status == "LISTEN"]
        )
        assert listening[0].laddr.ip == "127.0.0.1"
        llamafit.send_signal(signal.SIGINT)
        assert (llamafit.wait(), llamafit.stderr.read()) == (130, b"")
    assert support.has_ended(server)


@pytest.mark.parametrize(
    ("card", "flags"),
    [
        ("8.6:vmm=0", "-c 16k -np 1 -ctk q8_0"),
        ("8.6:vmm=0", "-c 4k -np 1 -fa off"),
        ("6.1", "-c 1k"),
        ("7.5", "-c 1k"),
        ("8.6", "-c 1k -bs"),
        ("8.6", "-c 2k --embeddings -ub 2048 --pooling none"),
    ],
)
@pytest.mark.usefixtures("lab")
def test_what_the_probe_does_not_show(card, flags):
    flags += " --cache-ram 0 --json"
    report = json.loads(
        check("llama-3.2-1b", "cuda-7880", flags, [f"A:7000:{card}:late=320"]).stdout
    )
    assert all(report["measured"][pool["name"]] <= pool["planned"] for pool in report["pools"])


def test_a_host_that_went_over_beside_a_card_is_told_its_ram():
    card, host = solve(
        support.inputs("llama-3.1-8b", support.machine(12, ram_gib=4), "-c 8k --cache-ram 3072")
    ).pools
    verdict = CheckResult(
        [PoolReading(card, 0), PoolReading(host, host.planned_bytes + 1024 * MIB)], []
    )
    assert (verdict.passed, verdict.margin_bytes, verdict.ram_bytes) == (False, None, 3072 * MIB)


@pytest.mark.parametrize("flag", ["--context-shift", "--cache-reuse 64"])
@pytest.mark.usefixtures("lab")
def test_a_shift_is_part_of_the_workload(flag):
    """A plan that does not count the shift is caught."""
    forget = "import llamafit.measure.workload, llamafit.memory.late_graphs as sizes"
    forget += "; sizes.can_shift = lambda config: False"  # the workload has the real one by now
    argv = [sys.executable, "-c", f"{forget}; from llamafit.cli import main; main()", "check"]
    argv += [zoo("tiny-dense"), "--server", support.server("debian"), "--json", "--margin", "0M"]
    argv += f"-c 32k -np 32 -ub 64 -ctk q4_0 -ctv q4_0 --cache-ram 0 {flag}".split()
    done = subprocess.run([*support.on_cards("A:4000:8.6:late=332"), *argv], capture_output=True)
    report = json.loads(done.stdout)
    over_bytes = report["measured"]["CUDA0"] - report["pools"][0]["planned"]
    assert not report["held"] and over_bytes > 32 * MIB


@pytest.mark.usefixtures("lab")
def test_a_driver_that_spills_to_ram_is_caught():
    """Its list leaves out another program, as Windows' does, and it fails no allocation."""
    card = ["A:2000:8.9:used=600:blind:spill"]
    result = check(
        "llama-3.2-1b",
        "debian",
        "-c 12k -ctk f16 -ub 512 -np 1 --vram 2000M --cache-ram 0 --json",
        card,
    )
    report = json.loads(result.stdout)
    assert result.returncode == 3 and "to shared memory" in report["failure"]


def test_windows_own_count_of_shared_memory_shows_a_spill(monkeypatch):
    machine = support.machine(12, system="windows")
    plan = solve(support.inputs("qwen3-30b-a3b", machine, "-c 8k --no-mmap"))
    pinned = plan.usage["host", "weights"] + plan.usage["host", "compute"]

    def found(shared_bytes):
        monkeypatch.setattr(windows, "shared_gpu_bytes", lambda pids: shared_bytes)
        return spill_found(plan, [], os.getpid())

    assert found(None) is found(pinned + 100 * MIB) is None
    assert "Prefer No Sysmem Fallback" in found(pinned + 900 * MIB)


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_mapped_weights_count_once(monkeypatch, platform):
    """The system's plain figure for a process has its mapped files, and these two have not."""
    machine = support.machine(*([48] if platform == "darwin" else []))
    metal = (
        structs.replace(device, backend="Metal", integrated=True) for device in machine.devices
    )
    flags = "-c 8k --no-repack --cache-ram 0"
    plan = solve(
        support.inputs("llama-3.1-8b", structs.replace(machine, devices=tuple(metal)), flags)
    )
    own_bytes = 1000 * MIB
    monkeypatch.setattr(windows, "private_working_set_bytes", lambda pid: own_bytes)
    monkeypatch.setattr(macos, "footprint_bytes", lambda pid: own_bytes)
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [])
    meter = MemoryMeter(
        write_record(os.getpid(), "", [], reservations_for(plan), False, Setup()), []
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        meter.sample([])
    (host,) = meter.readings(plan)
    file_bytes = os.path.getsize(zoo("llama-3.1-8b"))
    assert host.measured_bytes == pytest.approx(own_bytes + file_bytes, rel=0.01)


@pytest.mark.parametrize("origin", ["line", "variable", "config"])
def test_an_api_prefix_does_not_hide_the_server(debian, tmp_path, monkeypatch, origin):
    if origin == "variable":
        monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/llm")
    if origin == "config":
        (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
        config.write_text("[*]\napi-prefix = /llm\n")
    flags = "-c 512 --cache-ram 0 --json" + " --api-prefix /llm" * (origin == "line")
    assert json.loads(check("tiny-dense", "debian", flags).stdout)["held"]


def test_a_huge_log_is_read_in_little_memory(tmp_path):
    with (tmp_path / "log").open("a+b") as log:
        for _ in range(32):
            log.write(b"x" * MIB)
        log.write(b"\nCUDA error: out of memory\n")
        tracemalloc.start()
        with pytest.raises(ServerDiedError, match="out of memory"):
            TrialServer(None, 0, "", log).require_no_failed_allocation()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < 8 * MIB
