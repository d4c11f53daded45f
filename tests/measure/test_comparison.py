"""The search of `tune`, driven by made-up times."""

import random

import pytest

from llamafit.measure import comparison
from llamafit.measure.comparison import TrialTimes


def run_trials(seconds, noise=0.0, seed=0, changes=None, drift=0.0):
    """The index of the winner among plans of these true times, and the number of starts."""
    chance = random.Random(seed)
    records = [TrialTimes(count) for count in changes or [0] + [1] * (len(seconds) - 1)]
    starts = 0

    def start(record):
        nonlocal starts
        starts += 1
        luck = chance.lognormvariate(0, noise) * (1 + drift) ** starts
        true = seconds[records.index(record)]
        record.starts.append([true * luck * chance.lognormvariate(0, noise) for _ in range(2)])

    for record in records:
        start(record)
    for record in comparison.to_time_again(records):
        start(record)
    return records.index(comparison.winner(records)), starts


def test_a_large_gain_needs_no_repeat():
    assert run_trials([10, 5, 11]) == (1, 3)


def test_a_small_gain_is_repeated_until_it_is_clear():
    winner, starts = run_trials([10, 9.4], noise=0.005)
    assert winner == 1 and 2 < starts < 2 * comparison.MAX_STARTS


def test_a_gain_too_small_to_matter_keeps_the_simpler_plan():
    assert run_trials([10, 9.8]) == (0, 2)
    assert run_trials([10, 5, 4.95], changes=[0, 1, 2])[0] == 1


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
def test_noise_alone_seldom_wins(noise):
    false_gains = [run_trials([10, 10, 10], noise, seed)[0] != 0 for seed in range(200)]
    assert sum(false_gains) <= 20


def test_a_real_gain_is_found_in_noise():
    found = [run_trials([10, 10, 8], 0.04, seed)[0] == 2 for seed in range(100)]
    assert sum(found) >= 95


def test_a_machine_that_warms_up_does_not_favour_the_later_plan():
    assert run_trials([10, 10], drift=-0.04)[0] == 0


def test_a_plan_that_died_cannot_win():
    plan, died = TrialTimes(0, [[10.0]]), TrialTimes(1, [[1.0]], failure="out of memory")
    assert comparison.winner([plan, died]) is plan
    assert not list(comparison.to_time_again([plan, died]))
    assert comparison.winner([died, plan]) is None
