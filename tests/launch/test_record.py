import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil
import pytest

from llamafit import storage
from llamafit.hardware import launch_record, reservations
from llamafit.hardware.launch_record import Setup
from llamafit.hardware.nvidia import NvmlCard
from llamafit.launch.record import launches, write_record
from llamafit.units import GIB
from tests import support
from tests.support import LLAMAFIT, zoo

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def record(pid, **changes):
    """A record in format 1, which every later release has to read."""
    reservation = {
        "name": "CUDA0", "identity": "GPU-1", "pool": "CUDA0", "planned_bytes": 6 * GIB,
        "start_bytes": 5 * GIB, "free_bytes": 12 * GIB, "context_bytes": 0, "mapped_bytes": 0,
    }  # fmt: skip
    start = launch_record.process_start(psutil.Process(os.getppid()))
    fields = {"version": 1, "pid": pid, "process_start": start, "started_at": time.time()}
    fields |= {"summary": "A model", "flags": ["-c", "8192"], "promises": [reservation]}
    storage.write_json(storage.folder("state") / f"launch-{pid}-0.json", fields | changes)


def outstanding_gib(free_gib, cards=()):
    return (
        reservations.RunningServers(launches(), cards).outstanding_bytes("GPU-1", free_gib * GIB)
        / GIB
    )


def test_a_reservation_counts_until_it_is_taken():
    record(os.getppid())
    assert [outstanding_gib(12), outstanding_gib(9), outstanding_gib(2)] == [6, 3, 1]
    card = NvmlCard("A", "GPU-1", 12 * GIB, 8 * GIB, process_bytes=((os.getppid(), 4 * GIB),))
    assert outstanding_gib(8, [card]) == 2


@pytest.mark.parametrize(
    "changes",
    [{"pid": 2**22 + 1}, {"process_start": -5}, {"version": 2}, {"promises": [7]}, {"pid": None}],
    ids=["dead", "reused", "later format", "damaged", "no PID"],
)
def test_records_that_are_ignored(cli, changes):
    record(**{"pid": os.getppid()} | changes)
    assert outstanding_gib(12) == 0
    assert cli("explain").status == 0


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere a start time differs between boots")
def test_a_record_from_before_a_reboot_matches_no_process(cli):
    """Its PID and its start time since the boot are those of a process that runs now."""
    assert (
        write_record(os.getppid(), "", [], [], False, Setup()).boot_id
        == BOOT_ID.read_text().strip()
    )
    for changes in ({"boot_id": "another"}, {"started_at": psutil.boot_time() - 20}):
        shutil.rmtree(storage.folder("state"))
        record(os.getppid(), **changes)
        assert outstanding_gib(12) == 0
        (shown,) = cli("explain", "--json").json["servers"]
        assert not shown["running"]


def test_a_server_keeps_its_reservation_when_the_clock_is_set_forward():
    argv = [sys.executable, "-Sc", "print(flush=True); input()", "-c", "8192"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        start = launch_record.process_start(psutil.Process(server.pid))
        record(server.pid, process_start=start, started_at=time.time() - 86400)
        assert outstanding_gib(12) == 6
        server.kill()


@pytest.mark.parametrize(
    ("flags", "started"),
    [("-c 8k", 2), ("-c 32k -ctk f16 --gpu-only", 1), ("--vram 10G --gpu-only", 1)],
)
def test_two_servers_in_the_same_second(lab, tmp_path, flags, started):
    ledger = tmp_path / "ledger.json"
    support.run("--version", before=support.on_cards("A:14000:8.9:late=256", ledger=ledger))
    argv = [*support.joining(ledger), *LLAMAFIT, "serve", zoo("llama-3.1-8b"), *flags.split()]
    argv += ["--server", support.server("cuda-7880"), "--cache-ram", "0"]
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(support.serving(argv, tmp_path)) for _ in "12"]
        running = [served for served in both if served.started()]
        assert len(running) == started
        assert [s.process.returncode for s in both if s not in running] == [3] * (2 - started)
        for served in running:
            served.call("/completion", {"prompt": [50] * 8000, "n_predict": 1})
        assert json.loads(ledger.read_text())["cards"][0]["failures"] == 0

        shown = json.loads(support.run("explain", "--json", before=support.joining(ledger)).stdout)
        assert {server["pid"] for server in shown["servers"]} == {s.process.pid for s in running}
        for server in shown["servers"]:
            card = server["pools"][0]
            assert 0.9 * card["planned"] < card["used"] <= card["planned"]


def test_a_record_that_release_0_1_0_wrote_opens_whole(cli):
    written = json.loads((support.ROOT / "tests/data/launch-0.1.0.json").read_text())
    storage.write_json(storage.folder("state") / "launch-1-0.json", written)
    (opened,) = launches()
    assert written.pop("version") == 1
    read = msgspec.to_builtins(opened)
    assert {key: read[key] for key in written} == written
    assert [reservation.carved_bytes for reservation in opened.reservations] == [0, 0]
    (shown,) = cli("explain", "--json").json["servers"]
    assert [p["planned"] for p in shown["pools"]] == [
        p["planned_bytes"] for p in written["promises"]
    ]
