"""Finds the machine's figures: those with which the speed model gives the times that were seen.

Finds the factors by which a model's figures must change for it to match measured times.

The model is a black box, so there is no second copy of its formulas to keep in step. This is
Gauss-Newton least squares on logarithms, with a weak pull of every factor towards 1.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from llamafit.hardware.machine import Device, Machine, Measurement
from llamafit.hardware.measurements import apply_measurements
from llamafit.llamacpp.backends import HOST
from llamafit.measure.stopwatch import Timing
from llamafit.planner.plan import Plan
from llamafit.speed import processors
from llamafit.speed.constants import FITTED
from llamafit.speed.prices import upload_gbps
from llamafit.speed.timer import Speed, TurnTimer
from llamafit.turn import Turn

# How far off a figure may be before it is measured, in natural logarithms: 0.7 is a factor of two.
_DOUBTS = {
    "ram_gbps": 1.0,
    "cpu_tflops": 1.5,
    "upload_gbps": 1.5,
    "mapped_upload_gbps": 1.5,
    "bandwidth_gbps": 0.3,
    "tflops": 0.5,
}
_UNKNOWN_DEVICE_DOUBT = 1.0

Name = TypeVar("Name", bound=Hashable)
Predict = Callable[[Mapping[Name, float]], Sequence[float]]  # seconds; an absent factor is 1
Matrix = list[list[float]]

# All of these are in natural logarithms, so that 0.05 is about 5%.
_TIME_ERROR = 0.05  # of one measured time against a model with the right figures
_MOST_DOUBT = 0.2  # a factor that the times leave less certain than this is not learnt
_NUDGE = 0.02
_LONGEST_STEP = 0.7
_SETTLED = 0.001
_MOST_STEPS = 40


class Observation(NamedTuple):
    plan: Plan
    timing: Timing


class _Unknown(NamedTuple):
    """One factor, for this figure in each of these places."""

    figure: str
    places: tuple[str, ...]


def learn(machine: Machine, observations: Sequence[Observation]) -> list[Measurement]:
    """Only the figures that the observations determine."""
    now = time.time()

    def scaled(factors: Mapping[_Unknown, float]) -> list[Measurement]:
        return [
            Measurement(place, figure, _present_value(machine, place, figure) * factor, now)
            for (figure, places), factor in factors.items()
            for place in places
        ]

    def predict(factors: Mapping[_Unknown, float]) -> list[float]:
        tried = apply_measurements(machine, scaled(factors))
        return [
            seconds
            for plan, timing in observations
            for seconds in _token_seconds(estimate(plan, timing.turn, tried), timing)
        ]

    measured = [s for _, timing in observations for s in _token_seconds(timing, timing)]
    found = scaled(fit(dict(_doubts(machine, observations)), predict, measured))
    return [m._replace(value=float(f"{m.value:.4g}")) for m in found]


def estimate(plan: Plan, turn: Turn, machine: Machine) -> Speed:
    """The speed of this very placement, for another turn and with another machine's figures."""
    devices = {device.name: device for device in machine.all_devices}
    placement = plan.placement._replace(
        devices=tuple(devices[device.name] for device in plan.placement.devices)
    )
    timer = TurnTimer(replace(plan.config, machine=machine), turn)
    return timer.estimate(placement, plan.paged_share)


def _token_seconds(speed: Speed | Timing, seen: Timing) -> list[float]:
    if not seen.generation_tps:
        return [1 / speed.prompt_tps]
    return [1 / speed.prompt_tps, 1 / speed.generation_tps]


def _doubts(
    machine: Machine, observations: Sequence[Observation]
) -> Iterator[tuple[_Unknown, float]]:
    for figure in ("ram_gbps", "cpu_tflops"):
        yield _Unknown(figure, (HOST,)), _DOUBTS[figure]
    leads = (plan.placement.main_gpu for plan, _ in observations)
    for name in dict.fromkeys(
        main_gpu.name for main_gpu in leads if main_gpu and not main_gpu.integrated
    ):
        for figure in ("upload_gbps", "mapped_upload_gbps"):
            yield _Unknown(figure, (name,)), _DOUBTS[figure]
    for group in _device_groups(machine, observations):
        is_known = all(device.bandwidth_gbps for device in group)
        for figure in ("bandwidth_gbps", "tflops"):
            doubt = _DOUBTS[figure] if is_known else _UNKNOWN_DEVICE_DOUBT
            yield _Unknown(figure, tuple(device.name for device in group)), doubt


def _device_groups(machine: Machine, observations: Sequence[Observation]) -> list[list[Device]]:
    """Cards of one kind share a factor. So do all, unless each kind was also timed alone."""
    used = [
        {device.description for device, start, end in plan.placement.ranges() if start < end}
        for plan, _ in observations
    ]
    kinds = sorted(set[str]().union(*used))
    groups = [[d for d in machine.devices if d.description == kind] for kind in kinds]
    if all({kind} in used for kind in kinds):
        return groups
    return [[device for group in groups for device in group]]


def _present_value(machine: Machine, place: str, figure: str) -> float:
    if place == HOST:
        is_ram = figure == "ram_gbps"
        return processors.host_gbps(machine) if is_ram else machine.assumptions.cpu_tflops
    device = next(device for device in machine.all_devices if device.name == place)
    if figure == "bandwidth_gbps":
        return processors.device_gbps(machine, device)
    if figure == "tflops":
        return processors.device_tflops(machine, device)
    return upload_gbps(machine, device, figure == "mapped_upload_gbps", FITTED)


def fit(
    doubts: Mapping[Name, float], predict: Predict[Name], measured: Sequence[float]
) -> dict[Name, float]:
    """The factors that the times determine. `doubts` says how far off each figure may be.

    A figure that the times hardly depend on is left out. So is, of two that they cannot tell
    apart, the one that they say less about: it keeps its value, and the other takes the blame."""
    free = dict(doubts)
    while free:
        factors, left = _least_squares(free, predict, measured)
        undetermined = [name for name in free if left[name] > _MOST_DOUBT]
        if not undetermined:
            return factors
        del free[max(undetermined, key=lambda name: left[name] / free[name])]
    return {}


def _least_squares(
    doubts: Mapping[Name, float], predict: Predict[Name], measured: Sequence[float]
) -> tuple[dict[Name, float], dict[Name, float]]:
    """The best factors, and the doubt that is left of each."""
    names = list(doubts)

    def misses(logs: Sequence[float]) -> list[float]:
        """How far each time, and then each factor, is from where it should be, in its errors."""
        predicted = predict(dict(zip(names, map(math.exp, logs), strict=True)))
        times = [math.log(p / m) / _TIME_ERROR for p, m in zip(predicted, measured, strict=True)]
        return times + [log / doubts[name] for name, log in zip(names, logs, strict=True)]

    logs = [0.0] * len(names)
    covariance: Matrix = []
    for _ in range(_MOST_STEPS):
        now = misses(logs)
        slopes = []
        for index in range(len(names)):
            nudged = misses([*logs[:index], logs[index] + _NUDGE, *logs[index + 1 :]])
            slopes.append([(new - old) / _NUDGE for new, old in zip(nudged, now, strict=True)])
        covariance = _inverse([[_dot(a, b) for b in slopes] for a in slopes])
        gradient = [_dot(slope, now) for slope in slopes]
        step = [-_dot(row, gradient) for row in covariance]
        longest = max(map(abs, step), default=0)
        if longest < _SETTLED:
            break
        share = min(1, _LONGEST_STEP / longest)
        logs = [log + share * change for log, change in zip(logs, step, strict=True)]
    factors = {name: math.exp(log) for name, log in zip(names, logs, strict=True)}
    return factors, {name: math.sqrt(covariance[i][i]) for i, name in enumerate(names)}


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _inverse(matrix: Matrix) -> Matrix:
    """Gauss-Jordan. The pull towards 1 makes the matrix positive definite, so no pivot is 0."""
    size = len(matrix)
    rows = [row + [0.0] * size for row in matrix]
    for index, row in enumerate(rows):
        row[size + index] = 1.0
    for index in range(size):
        pivot = [value / rows[index][index] for value in rows[index]]
        rows = [[v - row[index] * p for v, p in zip(row, pivot, strict=True)] for row in rows]
        rows[index] = pivot
    return [row[size:] for row in rows]
