"""Finds the factors by which a model's figures must change for it to match measured times.

The model is a black box, so there is no second copy of its formulas to keep in step. This is
Gauss-Newton least squares on logarithms, with a weak pull of every factor towards 1.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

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
