"""The parts that a model's time is divided into."""

from collections.abc import Iterable
from functools import reduce
from operator import add, mul, sub
from typing import NamedTuple


class Parts(NamedTuple):
    """One figure for each part of a model: its seconds, its bytes, or a share of it."""

    blocks: float = 0  # what it costs to start their kernels
    dense: float = 0
    experts: float = 0
    output: float = 0
    full_attention: float = 0
    window_attention: float = 0
    recurrence: float = 0

    @staticmethod
    def total(many: Iterable["Parts"]) -> "Parts":
        return reduce(Parts.plus, many, Parts())

    def plus(self, other: "Parts") -> "Parts":
        return Parts._make(map(add, self, other))

    def minus(self, other: "Parts") -> "Parts":
        return Parts._make(map(sub, self, other))

    def times(self, factor: float) -> "Parts":
        return Parts._make([part * factor for part in self])

    def of(self, shares: "Parts") -> float:
        """The total for these shares of the model."""
        return float(sum(map(mul, self, shares)))


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0
