"""Chooses the quant of a model to take on this machine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from llamafit.advice.largest_models import is_usable, runs_well
from llamafit.planner.plan import Plan
from llamafit.planner.search import largest_accepted

LOW_BITS = 3.2  # below IQ3_XXS, answers get clearly worse
WORSE_ANSWERS = "So small a quant gives worse answers"
_LOSSLESS_BITS = 9  # above 8 bits plus scales, a larger file is only slower
_MOST_BITS_IN_RAM = 5.2  # the most bits per weight that pay off when weights are in RAM


class Sized(Protocol):
    """A model, or a file of which only the size is known."""

    @property
    def size_bytes(self) -> int: ...

    @property
    def bits_per_weight(self) -> float: ...


Q = TypeVar("Q", bound=Sized)


class _Goal(NamedTuple):
    least_bits: float
    most_bits: float
    accepts: Callable[[Plan], bool]


def is_on_gpus(plan: Plan) -> bool:
    return is_usable(plan) and plan.gpu_layers > 0 and not plan.ram_weight_bytes


_GOALS = (
    _Goal(LOW_BITS, _LOSSLESS_BITS, is_on_gpus),
    _Goal(LOW_BITS, _MOST_BITS_IN_RAM, runs_well),
    _Goal(0, LOW_BITS, is_on_gpus),
    _Goal(0, _MOST_BITS_IN_RAM, is_usable),
)


def choose_quant(groups: Sequence[Sequence[Q]], plan_for: Callable[[Q], Plan | None]) -> Q | None:
    """Return the largest quant that meets the first goal that any meets, or None.

    1. It has 3 to 8 bits, and is fully offloaded.
    2. It has 3 to 5 bits, and is not slow with weights in RAM.
    3. It has fewer bits, and is fully offloaded.
    4. It has up to 5 bits, and stays in memory.

    For one goal, a quant of an earlier group wins. `plan_for` returns None if nothing fits."""
    for least_bits, most_bits, accepts in _GOALS:
        for group in groups:
            quants = [quant for quant in group if least_bits <= quant.bits_per_weight <= most_bits]
            quants.sort(key=lambda quant: quant.size_bytes)
            if winner := largest_accepted(quants, plan_for, accepts):
                return winner[0]
    return None
