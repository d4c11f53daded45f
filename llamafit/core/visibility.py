"""Hides some CUDA or ROCm cards from a child process, which then numbers the rest from zero."""

from collections.abc import Mapping, Sequence


def showing_only(indices: Sequence[int], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to set. `indices` count the cards that this environment shows."""
    changed = {}
    # ROCm reads its own variable first, and CUDA's when that is unset.
    own = ["HIP_VISIBLE_DEVICES"] if environment.get("HIP_VISIBLE_DEVICES") else []
    for variable in ("CUDA_VISIBLE_DEVICES", *own):
        entries = [entry.strip() for entry in environment.get(variable, "").split(",") if entry]
        kept = [entries[index] if index < len(entries) else str(index) for index in indices]
        changed[variable] = ",".join(kept) or "-1"  # Windows drops a variable that is empty
    return changed
