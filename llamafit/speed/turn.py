"""The request that a plan is timed for, and how long it takes."""

from typing import NamedTuple


class Turn(NamedTuple):
    """One request, in tokens."""

    prompt: int
    reply: int
    depth: int  # what the context holds already


class Speed(NamedTuple):
    prompt_tps: float
    generation_tps: float
    turn_seconds: float  # the cost of a plan
    source: str  # of the weakest figure that it rests on: measured, catalogue or assumed

    @property
    def is_absolute(self) -> bool:
        """Whether the estimate means tokens per second, and not only a ranking."""
        return self.source != "assumed"
