"""Decides which plan is fastest, given the timing noise, and which plan to time again.

All runs within one start of a server share the same conditions: the machine's load, the GPU's
temperature and the memory pages that it got. So one start counts as one sample.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

MIN_GAIN = 0.03  # a smaller gain does not justify leaving the simpler plan
MAX_STARTS = 5  # a gain that is not significant by then is treated as noise

_ASSUMED_NOISE = 0.02  # between two starts of one plan, until repeats give an estimate
# A significant gain is this many standard errors. As with Student's t, more are required while the
# noise is estimated from few repeats.
_STANDARD_ERRORS = 2.5
_EXTRA_STANDARD_ERRORS = 4.0


@dataclass(eq=False)
class TrialTimes:
    """The measured times of one plan."""

    changes: int  # how many settings it changes; the planner's own plan changes none
    starts: list[list[float]] = field(default_factory=list)  # per start, the seconds of each turn
    failure: str | None = None

    @property
    def is_timed(self) -> bool:
        return bool(self.starts) and not self.failure

    @property
    def log_seconds(self) -> list[float]:
        """The mean log time of each start. A difference of logarithms is a ratio of times."""
        return [fmean(map(math.log, turns)) for turns in self.starts]


def gain(other: TrialTimes, baseline: TrialTimes) -> float:
    """How much faster `other` is: 0.25 means that `baseline` takes 25% longer."""
    return math.exp(fmean(baseline.log_seconds) - fmean(other.log_seconds)) - 1


def winner(records: Sequence[TrialTimes]) -> TrialTimes | None:
    """The first record, which is the planner's, unless another is significantly faster."""
    best = records[0]
    if not best.is_timed:
        return None
    noise_bound = _noise_bound(records)
    timed = [record for record in records if record.is_timed]
    for other in sorted(timed, key=lambda r: (r.changes, fmean(r.log_seconds))):
        if _is_significant(other, best, noise_bound):
            best = other
    return best


def to_time_again(records: Sequence[TrialTimes]) -> Iterator[TrialTimes]:
    """Yields the plans to time again, until each gain is significant or has used up its starts.

    The caller must add a start or a failure to each record before it asks for the next."""
    while best := winner(records):
        undecided = [
            record
            for record in records
            if record.is_timed
            and gain(record, best) >= MIN_GAIN
            and min(len(record.starts), len(best.starts)) < MAX_STARTS
        ]
        if not undecided:
            return
        other = min(undecided, key=lambda record: fmean(record.log_seconds))
        # Alternate between the two, so that a machine that slows down over time favours neither.
        yield min(best, other, key=lambda record: len(record.starts))


def _is_significant(other: TrialTimes, baseline: TrialTimes, noise_bound: float) -> bool:
    threshold = noise_bound * math.sqrt(1 / len(other.starts) + 1 / len(baseline.starts))
    return gain(other, baseline) >= max(MIN_GAIN, math.expm1(threshold))


def _noise_bound(records: Sequence[TrialTimes]) -> float:
    """How far noise may move one start's log time. The assumed noise counts as one repeat."""
    timed = [record for record in records if record.is_timed]
    turns = [[math.log(s) for s in start] for record in timed for start in record.starts]
    squares, repeats = _sum_of_squares(turns)
    assumed_variance = max(_ASSUMED_NOISE**2, squares / max(repeats, 1))
    squares, repeats = _sum_of_squares(record.log_seconds for record in timed)
    noise = math.sqrt((assumed_variance + squares) / (1 + repeats))
    return noise * (_STANDARD_ERRORS + _EXTRA_STANDARD_ERRORS / (1 + repeats))


def _sum_of_squares(groups: Iterable[Sequence[float]]) -> tuple[float, int]:
    """The sum of squared distances from each group's mean, and the degrees of freedom."""
    squares, repeats = 0.0, 0
    for group in groups:
        mean = fmean(group)
        squares += sum((value - mean) ** 2 for value in group)
        repeats += len(group) - 1
    return squares, repeats
