"""Where llamafit's own files are, and the key names that every release has to write."""

import json
import sys

import platformdirs
import psutil
import pytest
from platformdirs import macos, unix, windows

from llamafit import storage
from llamafit.hardware.launch_record import Setup
from llamafit.hardware.measurements import Winner
from llamafit.launch import profile
from llamafit.launch.record import write_record
from llamafit.launch.setup import reservations_for
from llamafit.planner.decisions import solve
from tests import support


@pytest.mark.parametrize(
    ("system", "places", "expected"),
    [
        ("linux", unix.Unix, "/home/u/.local/state/llamafit"),
        ("darwin", macos.MacOS, "/home/u/Library/Application Support/llamafit"),
        ("win32", windows.Windows, "/local/llamafit/state"),
    ],
)
@support.not_on_windows("the paths are POSIX paths")
def test_the_state_folder_is_where_0_1_0_had_it(monkeypatch, system, places, expected):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setattr(windows, "get_win_folder", lambda _: "/local")
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platformdirs, "PlatformDirs", places)
    assert storage.folder("state").as_posix() == expected


@support.not_on_windows("there is no flock")
def test_the_launch_lock_is_the_one_that_0_1_0_takes():
    import fcntl

    with (
        storage.launch_lock(),
        (storage.folder("state") / "launch.lock").open("ab") as file,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_damaged_cache_entry_is_forgotten():
    storage.write_cache("Host 100", "key")
    assert storage.read_cache("key") == "Host 100"
    (path,) = storage.folder("cache").iterdir()
    path.write_text(path.read_text().replace("100", "10"))
    assert storage.read_cache("key") is None


def test_the_profile_is_written_with_the_released_keys():
    profile.update(lambda kept: kept.winners.update(k=Winner("m", {"-ub": "2048"}, 7, 6)))
    written = json.loads(profile.location().read_bytes())
    released = {"model": "m", "choices": {"-ub": "2048"}, "spilled_bytes": 7, "measured_at": 6}
    assert written["format"] == 1 and written["winners"]["k"].items() >= released.items()


def record_a_server():
    """The parent process stands in for the server."""
    plan = solve(support.inputs("tiny-dense", support.machine(8), "-c 1k"))
    write_record(psutil.Process().ppid(), "", [], reservations_for(plan), False, Setup())


def test_a_launch_record_is_written_with_the_released_keys():
    record_a_server()
    (path,) = storage.folder("state").glob("launch-*.json")
    written = json.loads(path.read_bytes())
    released = json.loads((support.ROOT / "tests/data/launch-0.1.0.json").read_bytes())
    assert written["version"] == 1 and written.keys() >= released.keys()
    assert written["promises"][0].keys() >= released["promises"][0].keys()


def test_the_machine_file_is_written_with_the_released_keys(cli, stored_server):
    record_a_server()
    server = stored_server(devices=["CUDA0: A card (8000 MiB, 7000 MiB free)"])
    written = cli("devices", "--json", "--server", server).json["machine_file"]
    machine = written["machine"]
    assert written["format"] == 1 and "promised_bytes" in machine
    assert "promised_bytes" in machine["devices"][0]
    assert machine["neighbours"][0].keys() >= {"pid", "summary", "claimed_bytes"}
