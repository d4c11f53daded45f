"""Arithmetic for pools that several models share, when any `count` of the models may be loaded."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

Sizes = Mapping[str, int]  # bytes by the name of a model
PoolSizes = Mapping[str, int]  # bytes by the name of a pool

_MAX_SEARCH_STEPS = 200_000


def peak_bytes(sizes: Iterable[int], count: int) -> int:
    """The pool's usage when the largest `count` models are loaded."""
    return sum(heapq.nlargest(count, sizes))


def room_bytes(name: str, sizes: Sizes, count: int, capacity_bytes: int) -> int:
    """The maximum size of one model, if the other models do not change."""
    others = (size for other, size in sizes.items() if other != name)
    return capacity_bytes - peak_bytes(others, count - 1)


def level_bytes(sizes: Sizes, fixed: Collection[str], count: int, capacity_bytes: int) -> int:
    """The highest size limit per model at which the models fit. `fixed` ones keep their size."""

    def peak_under(level: int) -> int:
        capped = (size if name in fixed else min(size, level) for name, size in sizes.items())
        return peak_bytes(capped, count)

    return _largest_that_fits(peak_under, capacity_bytes)


def fair_shares(
    sizes: Sizes, wanted_more: Sizes, count: int, capacity_bytes: int
) -> dict[str, int]:
    """The sizes after each model has gained the same number of bytes, up to what it wants."""

    def grown(gain: int) -> dict[str, int]:
        return {name: size + min(gain, wanted_more.get(name, 0)) for name, size in sizes.items()}

    gain = _largest_that_fits(lambda gain: peak_bytes(grown(gain).values(), count), capacity_bytes)
    return grown(gain)


def _largest_that_fits(peak_at: Callable[[int], int], capacity_bytes: int) -> int:
    """The largest argument for which `peak_at` is within the capacity, found by bisection."""
    return max(bisect_right(range(capacity_bytes + 1), capacity_bytes, key=peak_at) - 1, 0)


def largest_sets(
    sizes_by_model: Mapping[str, PoolSizes], capacity: PoolSizes, max_models: int
) -> Iterator[tuple[str, ...]]:
    """The sets that fit and have no room for another model. Earlier models are preferred.

    There may be very many, so the search stops after a fixed number of steps."""
    names = list(sizes_by_model)

    def those_that_fit(candidates: Iterable[int], left: PoolSizes) -> list[int]:
        return [
            index
            for index in candidates
            if all(size <= left[pool] for pool, size in sizes_by_model[names[index]].items())
        ]

    steps = 0
    stack: list[tuple[tuple[int, ...], PoolSizes]] = [((), capacity)]
    while stack and steps < _MAX_SEARCH_STEPS:
        chosen, left = stack.pop()
        steps += len(names)
        outside = (index for index in range(len(names)) if index not in chosen)
        addable = those_that_fit(outside, left) if len(chosen) < max_models else []
        if chosen and not addable:
            yield tuple(names[index] for index in chosen)
        for index in reversed(addable):
            if not chosen or index > chosen[-1]:
                taken = sizes_by_model[names[index]]
                remaining = {pool: size - taken.get(pool, 0) for pool, size in left.items()}
                stack.append(((*chosen, index), remaining))
