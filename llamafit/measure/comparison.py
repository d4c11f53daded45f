"""Decides which plan to time next, and whether a gain stands clear of the noise.

The runs of one start of a server share its luck: the load on the machine, the heat of the card,
the pages it was given. So the unit of evidence is a start, not a run.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

LEAST_GAIN = 0.03  # a smaller one is not worth a departure from the simpler plan
MOST_STARTS = 5  # a gain that is not clear by then is taken for noise

_ASSUMED_NOISE = 0.02  # between two starts of one plan, until repeats tell better
# How many standard errors make a gain clear. As with Student's t, it takes more while the noise
# itself is known from few repeats.
_STANDARD_ERRORS = 2.5
_MORE_WITHOUT_REPEATS = 4.0


@dataclass(eq=False)
class RaceRecord:
    """What is known of one plan's time."""

    changes: int  # how many settings it changes; the planner's own plan changes none
    starts: list[list[float]] = field(default_factory=list)  # for each, the seconds of its turns
    failure: str | None = None

    @property
    def is_timed(self) -> bool:
        return bool(self.starts) and not self.failure

    @property
    def log_seconds(self) -> list[float]:
        """One for each start. Logarithms make a difference a ratio."""
        return [fmean(map(math.log, turns)) for turns in self.starts]


def gain(challenger: RaceRecord, holder: RaceRecord) -> float:
    """0.25 means that the holder takes a quarter longer."""
    return math.exp(fmean(holder.log_seconds) - fmean(challenger.log_seconds)) - 1


def winner(records: Sequence[RaceRecord]) -> RaceRecord | None:
    """The first record, which is the planner's, unless another is clearly faster."""
    holder = records[0]
    if not holder.is_timed:
        return None
    doubt = _doubt(records)
    timed = [record for record in records if record.is_timed]
    for challenger in sorted(timed, key=lambda r: (r.changes, fmean(r.log_seconds))):
        if _is_clear(challenger, holder, doubt):
            holder = challenger
    return holder


def rematches(records: Sequence[RaceRecord]) -> Iterator[RaceRecord]:
    """The plans to start again, until every gain is clear or has had its chances.

    The caller adds a start or a failure to each record before it asks for the next."""
    while holder := winner(records):
        hopefuls = [
            record
            for record in records
            if record.is_timed
            and gain(record, holder) >= LEAST_GAIN
            and min(len(record.starts), len(holder.starts)) < MOST_STARTS
        ]
        if not hopefuls:
            return
        challenger = min(hopefuls, key=lambda record: fmean(record.log_seconds))
        # They take turns, so that a machine that slows down over time favours neither.
        yield min(holder, challenger, key=lambda record: len(record.starts))


def _is_clear(challenger: RaceRecord, holder: RaceRecord, doubt: float) -> bool:
    luck = doubt * math.sqrt(1 / len(challenger.starts) + 1 / len(holder.starts))
    return gain(challenger, holder) >= max(LEAST_GAIN, math.expm1(luck))


def _doubt(records: Sequence[RaceRecord]) -> float:
    """How far luck may take one start. The assumed noise counts as one repeat."""
    timed = [record for record in records if record.is_timed]
    turns = [[math.log(s) for s in start] for record in timed for start in record.starts]
    squares, repeats = _scatter(turns)
    assumed_variance = max(_ASSUMED_NOISE**2, squares / max(repeats, 1))
    squares, repeats = _scatter(record.log_seconds for record in timed)
    noise = math.sqrt((assumed_variance + squares) / (1 + repeats))
    return noise * (_STANDARD_ERRORS + _MORE_WITHOUT_REPEATS / (1 + repeats))


def _scatter(groups: Iterable[Sequence[float]]) -> tuple[float, int]:
    """The sum of squared distances from each group's mean, and the degrees of freedom."""
    squares, repeats = 0.0, 0
    for group in groups:
        mean = fmean(group)
        squares += sum((value - mean) ** 2 for value in group)
        repeats += len(group) - 1
    return squares, repeats
