"""How long a turn takes."""

from typing import NamedTuple

SOURCES = ("measured", "catalogue", "assumed")  # the best first


class Speed(NamedTuple):
    prompt_tps: float
    generation_tps: float  # for each user; 0 for a server that only embeds or reranks
    turn_seconds: float
    source: str  # the weakest among those of its GPUs' figures

    @property
    def is_absolute(self) -> bool:
        """Whether the estimate means tokens per second, and not only a ranking."""
        return self.source != "assumed"
