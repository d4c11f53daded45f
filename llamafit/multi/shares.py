"""The arithmetic of one pool that several models share, of which any `count` may be loaded."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

Sizes = Mapping[str, int]  # bytes by the name of a model
PoolSizes = Mapping[str, int]  # bytes by the name of a pool

_MOST_SEARCH_STEPS = 200_000


def peak_bytes(sizes: Iterable[int], count: int) -> int:
    """What the pool holds when the largest `count` models are loaded."""
    return sum(heapq.nlargest(count, sizes))


def room_bytes(name: str, sizes: Sizes, count: int, capacity_bytes: int) -> int:
    """The most that one model may take while the others stay as they are."""
    others = (size for other, size in sizes.items() if other != name)
    return capacity_bytes - peak_bytes(others, count - 1)


def level_bytes(sizes: Sizes, rigid: Collection[str], count: int, capacity_bytes: int) -> int:
    """The highest ceiling under which the models fit. Rigid models keep their size."""

    def peak_under(level: int) -> int:
        capped = (size if name in rigid else min(size, level) for name, size in sizes.items())
        return peak_bytes(capped, count)

    return _largest_that_fits(peak_under, capacity_bytes)


def fair_shares(
    sizes: Sizes, wanted_more: Sizes, count: int, capacity_bytes: int
) -> dict[str, int]:
    """Every model gains the same number of bytes, or what it wants if that is less."""

    def grown(gain: int) -> dict[str, int]:
        return {name: size + min(gain, wanted_more.get(name, 0)) for name, size in sizes.items()}

    gain = _largest_that_fits(lambda gain: peak_bytes(grown(gain).values(), count), capacity_bytes)
    return grown(gain)


def _largest_that_fits(peak_at: Callable[[int], int], capacity_bytes: int) -> int:
    return max(bisect_right(range(capacity_bytes + 1), capacity_bytes, key=peak_at) - 1, 0)


def largest_sets(
    sizes_by_model: Mapping[str, PoolSizes], capacity: PoolSizes, most_members: int
) -> Iterator[tuple[str, ...]]:
    """The sets that fit and that no further model can join. Earlier models come in first.

    There may be very many, so the search ends after a fixed number of steps."""
    names = list(sizes_by_model)

    def joiners(candidates: Iterable[int], left: PoolSizes) -> list[int]:
        return [
            index
            for index in candidates
            if all(size <= left[pool] for pool, size in sizes_by_model[names[index]].items())
        ]

    steps = 0
    stack: list[tuple[tuple[int, ...], PoolSizes]] = [((), capacity)]
    while stack and steps < _MOST_SEARCH_STEPS:
        members, left = stack.pop()
        steps += len(names)
        outside = (index for index in range(len(names)) if index not in members)
        could_join = joiners(outside, left) if len(members) < most_members else []
        if members and not could_join:
            yield tuple(names[index] for index in members)
        for index in reversed(could_join):
            if not members or index > members[-1]:
                taken = sizes_by_model[names[index]]
                less = {pool: size - taken.get(pool, 0) for pool, size in left.items()}
                stack.append(((*members, index), less))
