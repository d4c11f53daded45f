import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamafit.hardware.measurements import Figure, Profile, Winner
from llamafit.launch import profile


def note(hardware, value=40.0):
    def change(kept):
        kept.figures[hardware] = {"ram_gbps": Figure(value, 1.7e9)}

    return profile.update(change)


def written(text):
    path = profile.location()
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return path


def with_figure(figure):
    return json.dumps({"format": 1, "figures": {"CPU": {"ram_gbps": figure}}, "winners": {}})


def test_format_1_opens():
    written(
        '{"format": 1, "figures": {"CPU": {"ram_gbps": {"value": 41.5, "measured_at": 5}}},'
        ' "winners": {"k": {"model": "m", "choices": {"-ub": "2048"}, "spilled_bytes": 7,'
        ' "measured_at": 6}}}'
    )
    winners = {"k": Winner("m", {"-ub": "2048"}, 7, 6)}
    assert profile.load() == (Profile({"CPU": {"ram_gbps": Figure(41.5, 5)}}, winners), ())


def test_writers_at_once_all_keep_what_they_measured():
    with ThreadPoolExecutor(8) as writers:
        assert all(saving.saved for saving in writers.map(note, "abcdefgh"))
    assert sorted(profile.load()[0].figures) == list("abcdefgh")


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"format": 1, "figures": {',
        "[]",
        '{"format": 1, "figures": {"CPU": 3}, "winners": {}}',
        '{"format": 1, "figures": {}, "winners": {"k": {}}}',
        *(with_figure({"value": v, "measured_at": 5}) for v in (0, -1, "9", float("nan"), 1e99)),
        with_figure({"value": 1, "measured_at": 1e99}),
    ],
)
def test_a_corrupt_profile_is_ignored_and_then_set_aside(text):
    path = written(text)
    kept, (warning,) = profile.load()
    assert kept == Profile({}, {}) and "corrupt" in warning and path.read_text() == text

    saved, (warning,) = note("CPU")
    (aside,) = path.parent.glob("*corrupt*")
    assert saved and str(aside) in warning and aside.read_text() == text
    assert profile.load() == (Profile({"CPU": {"ram_gbps": Figure(40, 1.7e9)}}, {}), ())


def test_a_newer_format_is_left_alone():
    path = written('{"format": 2}')
    saved, (warning,) = note("CPU")
    assert not saved and "newer" in warning and "newer" in profile.load()[1][0]
    assert path.read_text() == '{"format": 2}'


def test_a_write_that_fails_is_reported_and_loses_nothing(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    note("CPU", 40)
    monkeypatch.setattr(os, "fsync", full)
    saved, (warning,) = note("CPU", 50)
    assert not saved and "No space left" in warning
    assert profile.load()[0].figures["CPU"]["ram_gbps"].value == 40


def test_forgetting():
    assert profile.forget() is None
    note("CPU")
    assert profile.forget() == profile.location() and profile.load() == (Profile({}, {}), ())
