"""The conclusions of `status`, for servers that the lab cannot run."""

import os
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from llamafit.hardware import linux
from llamafit.hardware.exit_cause import ExitCause
from llamafit.hardware.launch_record import (
    LaunchRecord,
    PlannedModel,
    Rates,
    Reading,
    Reservation,
    Setup,
)
from llamafit.hardware.nvidia import NvmlCard
from llamafit.llamacpp.address import Address
from llamafit.llamacpp.metrics import Metrics
from llamafit.report.status_json import status_object
from llamafit.status.asking import next_reading
from llamafit.status.findings import find_problems
from llamafit.status.servers import ModelStatus, ServerStatus, Status
from llamafit.units import GIB, MIB
from tests import support

NAME = "Qwen3.6 27B (Q4_K_M)"
CARD = Reservation("CUDA0", "GPU-1", "CUDA0", 23 * GIB, 22 * GIB, 24 * GIB, 0, 0, 0, "RTX 3090")
RAM = Reservation("host", "host", "host", 19 * GIB, GIB, 56 * GIB, 0, 0)
PLANNED = PlannedModel(
    NAME, 0, 1, 65536, 65536, prompt_rates=Rates(1300, 800), reply_rates=Rates(41, 30)
)
HEALTHY = Metrics(
    read_tokens=115_000,
    read_seconds=100,
    reply_tokens=36_000,
    reply_seconds=1000,
    batches=36_100,
    longest_tokens=30_000,
    cached_tokens=1_800_000,
)


def server(planned=PLANNED, card=CARD, used_gib=22.6, **figures):
    setup = Setup("key", NAME, "12359", ("RTX 3090",), (planned,), may_ask_metrics=True)
    record = LaunchRecord(os.getpid(), 0, 0, "", [], [card, RAM], setup=setup)
    reading = Reading(0, structs.replace(HEALTHY, **figures), 0)
    return ServerStatus(
        record,
        "running",
        {card.name: int(used_gib * GIB), "host": 11 * GIB},
        Address(["127.0.0.1"], 8080),
        models=[ModelStatus(NAME, "running", planned, reading, is_current=True)],
    )


def findings(status, busy_percent=None):
    cpu = SimpleNamespace(wait_for_sample=lambda: None, busy_percent=lambda: busy_percent)
    return " ".join(find_problems(status, cpu, has_key=False))


DRAFTED = structs.replace(PLANNED, tokens_per_step=2.5, step_cost=1.4)


@pytest.mark.parametrize(
    "status",
    [
        server(),
        server(reply_seconds=1900),  # within what an estimate can be off
        server(reply_seconds=3600, busy_slots=3),  # each of several users is slower
        server(reply_tokens=5, reply_seconds=5),
        server(structs.replace(PLANNED, reply_rates=None), reply_seconds=9000),
        server(structs.replace(PLANNED, reply_rates=Rates(9000, 9000)), reply_seconds=90),
        server(cached_tokens=0, longest_tokens=500),  # short prompts, such as for titles
        server(cached_tokens=0, read_tokens=30_000),  # one long document
        server(cached_tokens=None),
        server(DRAFTED, drafts=1000, drafted_tokens=3000, accepted_tokens=900),
    ],
)
def test_ordinary_use_gets_no_warning(status):
    assert findings(status, busy_percent=90) == ""


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (server(reply_seconds=9000), "4.0 tokens/s, far slower.*No cause shows"),
        (server(reply_seconds=9000, used_gib=20), "spilled at least 2.0 GiB.*--margin 2560M"),
        (server(used_gib=23.5), "512 MiB more of CUDA0 than planned"),
        (server(cached_tokens=9000), "client changes their start"),
        (server(structs.replace(PLANNED, saved_tokens=8000), cached_tokens=0), "saves 8,000"),
        (server(running_requests=1, waiting_requests=1), "1 request waits.*--users 2"),
        (server(DRAFTED, drafts=1000, drafted_tokens=3000, accepted_tokens=300), "^The draft"),
        (server(drafts=100, drafted_tokens=4000, accepted_tokens=200), "5% of its tokens"),
        (
            server(
                structs.replace(PLANNED, generates=False, reply_rates=None),
                batches=100,
                read_seconds=2000,
            ),
            "It reads 58 tokens/s",
        ),
    ],
)
def test_a_fault_is_named(status, said):
    assert re.search(said, findings(status))


def test_a_busy_cpu_is_named_for_a_slow_server():
    assert re.search(r"80% of the CPU.*`-t \d+`", findings(server(reply_seconds=9000), 80))


@pytest.mark.parametrize(
    ("name", "bar_mib", "is_named"),
    [("Vulkan0", 256, True), ("Vulkan0", 32768, False), ("CUDA0", 256, False)],
)
def test_a_small_bar_is_named_for_vulkan(name, bar_mib, is_named):
    status = server(card=replace(CARD, name=name, pool=name), reply_seconds=9000)
    status.cards = [NvmlCard("", "GPU-1", 0, 0, bar_bytes=bar_mib * MIB)]
    assert ("GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM=1" in findings(status)) == is_named


@support.not_on_windows("a PCI address has colons")
def test_the_bar_of_a_card_in_sysfs(tmp_path):
    """Each line has a resource's start, end and flags (the kernel's sysfs-pci.rst)."""
    (folder := tmp_path / "sys/bus/pci/devices/0000:03:00.0").mkdir(parents=True)
    (folder / "resource").write_text(
        "0x00000000d0000000 0x00000000dfffffff 0x000000000014220c\n"
        "0x0000000000000000 0x0000000000000000 0x0000000000000000\n"
        "0x00000000e0000000 0x00000000e01fffff 0x000000000014220c\n"
    )
    assert linux.largest_bar_bytes("0000:03:00.0", tmp_path) == 256 * MIB
    assert linux.largest_bar_bytes("0000:04:00.0", tmp_path) is None


def test_a_night_of_slow_replies_is_not_lost_in_the_average():
    def later(reading, tokens, seconds, pid=1):
        metrics = structs.replace(HEALTHY, reply_tokens=tokens, reply_seconds=seconds)
        return next_reading(reading, pid, metrics)

    reading = later(later(None, 36_000, 1000), 36_100, 1020)
    assert reading.recent_tps is None  # too few tokens to tell
    reading = later(reading, 36_300, 1060)
    assert reading.recent_tps == later(reading, 36_300, 1060).recent_tps == 5
    assert later(reading, 90_000, 2000, pid=2).recent_tps is None
    status = server()
    status.models[0].reading = reading
    assert "Replies run at 5.0 tokens/s, far slower" in findings(status)


def test_the_report_has_no_address_of_the_user():
    status = server(card=replace(CARD, name="RPC[box.example:50052]"), used_gib=24)
    status.address = Address(["8.8.8.8", "192.168.1.5"], 80)
    status.findings = [findings(status)]
    shown = status_object(Status([status], [status], []))
    assert shown["servers"][0]["addresses"] == ["http://<address>:80", "http://192.168.1.5:80"]
    assert not re.search("example|GPU-1", str(shown))


@support.not_on_windows("rich may leave the last column free")
def test_the_screen_in_the_manual(cli, monkeypatch):
    now, before = server(), server()
    changes = ("the build was 11669", "the context was 119,808 tokens")
    setup = structs.replace(now.record.setup, changes=changes)
    now.record = structs.replace(now.record, pid=4242, started_at=1798e6, setup=setup)
    before.record = structs.replace(before.record, started_at=1797e6)
    before.used_bytes, before.end = None, ExitCause("stopped")
    status = Status([now], [before, now], [])
    monkeypatch.setattr("llamafit.cli.status.take_status", lambda *_: status)
    clock = SimpleNamespace(
        time=lambda: 1798e6 + 3 * 86400, localtime=time.gmtime, strftime=time.strftime
    )
    monkeypatch.setattr("llamafit.report.status.time", clock)
    shown = cli("status").out
    assert f"$ llamafit status\n{shown}```" in (support.ROOT / "docs/service.md").read_text(
        "utf-8"
    ), shown


def test_status_takes_no_model(cli):
    assert cli("status", "model.gguf").is_error(2)
    assert cli("status", "--port", "8080").is_error(2, "only --api-key")
