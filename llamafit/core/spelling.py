"""Finds what a mistyped command or flag was meant to be."""

from collections.abc import Iterable

_LEAST_LIKENESS = 0.8  # of difflib's ratio: one slip in five letters
_SHORTEST_ABBREVIATION = 3


def nearest(typed: str, known: Iterable[str]) -> str | None:
    """None if nothing is near. Among equals the first of `known` wins."""
    from difflib import SequenceMatcher  # only a mistake pays for the import

    wanted = _letters(typed)
    spellings = {name: _letters(name) for name in known}
    likeness = {
        name: 1.0 if letters == wanted else SequenceMatcher(None, wanted, letters).ratio()
        for name, letters in spellings.items()
    }
    best = max(likeness, key=likeness.__getitem__, default=None)
    if best is None or likeness[best] == 1:
        return best
    for name, letters in spellings.items():
        if _is_swap(wanted, letters):
            return name
    if likeness[best] >= _LEAST_LIKENESS:
        return best
    if len(wanted) >= _SHORTEST_ABBREVIATION:
        return next((name for name, full in spellings.items() if full.startswith(wanted)), None)
    return None


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _is_swap(typed: str, name: str) -> bool:
    """Two neighbouring letters changed places, which the ratio punishes in a short word."""
    swaps = (name[:i] + name[i + 1] + name[i] + name[i + 2 :] for i in range(len(name) - 1))
    return len(typed) == len(name) > 2 and typed in swaps
