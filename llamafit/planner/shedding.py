"""Which tensors to move to the host, when a card is a given number of bytes short."""

from bisect import bisect_left
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from llamafit.memory.weights import Layout, Piece

_CHOICE = 7  # tensors


class Shed(NamedTuple):
    """Every piece before `stop`, and of the pieces after it those whose bit is set."""

    bytes_before: int
    bits: int
    stop: int


@cache
def _subsets(sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each sum that these sizes can make, with the earliest choice that makes it."""
    sums = {0: 0}
    for index, size in enumerate(sizes):
        for total, bits in list(sums.items()):
            sums.setdefault(total + size, bits | 1 << index)
    return list(sums.items())


class Shedder:
    """Whole layers go first, because every layer that is cut costs a trip to the CPU and back.
    The last few tensors are chosen one by one to waste the least of the card."""

    def __init__(self, pieces: tuple[Piece, ...], units: int) -> None:
        self.pieces = pieces
        sizes = tuple(piece.size_bytes + piece.lora_bytes for piece in pieces)
        self.before = list(accumulate(sizes, initial=0))
        self.read_share = sum(piece.read_bytes for piece in pieces) / max(self.before[-1], 1)
        piece_units = [piece.unit for piece in pieces]
        self.index = [bisect_left(piece_units, unit) for unit in range(units + 1)]
        self.options = sorted(
            Shed(self.before[stop] + total, bits, stop)
            for stop in range(len(pieces) + 1)
            for total, bits in _subsets(sizes[stop + 1 : stop + 1 + _CHOICE])
        )
        self.option_bytes = [option.bytes_before for option in self.options]

    def total_bytes(self, start: int, end: int) -> int:
        return self.before[self.index[end]] - self.before[self.index[start]]

    def shed_bytes(self, start: int, end: int, short_bytes: int) -> int:
        return self._least(start, end, short_bytes).bytes_before - self.before[self.index[start]]

    def shed(self, start: int, end: int, short_bytes: int) -> tuple[Piece, ...]:
        _, bits, stop = self._least(start, end, short_bytes)
        chosen = (self.pieces[stop + 1 + bit] for bit in range(_CHOICE) if bits >> bit & 1)
        return (*self.pieces[self.index[start] : stop], *chosen)

    def _least(self, start: int, end: int, short_bytes: int) -> Shed:
        low, high = self.index[start], self.index[end]
        if short_bytes <= 0:
            return Shed(self.before[low], 0, low)
        position = bisect_left(
            self.option_bytes, min(self.before[low] + short_bytes, self.before[high])
        )
        while True:  # ends at the option that takes everything, at the latest
            _, bits, stop = option = self.options[position]
            if low <= stop <= high and (not bits or stop + bits.bit_length() < high):
                return option
            position += 1


@lru_cache(maxsize=4)
def shedder(layout: Layout, experts: bool) -> Shedder:
    return Shedder(layout.experts if experts else layout.dense, len(layout.size_before) - 1)
