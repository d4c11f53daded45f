"""What a machine can run: the largest dense model and mixture of experts that are fast enough."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from llamafit.hardware.machine import Machine
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.model.typical import DENSE, MIXTURES, TypicalSize, typical_model
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan

READING_TPS = 7  # tokens a second; a slower reply keeps its reader waiting

T = TypeVar("T")


class LargestModel(NamedTuple):
    size: TypicalSize
    plan: Plan


class LargestModels(NamedTuple):
    dense: LargestModel | None  # fully offloaded, if there is a GPU
    mixture_on_gpu: LargestModel | None  # None also if it is the same as the next
    mixture: LargestModel | None  # its experts may be in RAM


def is_usable(plan: Plan) -> bool:
    """Whether the plan is all in memory, and has the context that was given or a useful one."""
    wanted = choices.given_context(plan.inputs) or choices.minimum_context(plan.inputs)
    return plan.fits and not plan.paged_bytes and plan.context >= wanted


def is_slow(plan: Plan) -> bool:
    return plan.config.generates and plan.speed.generation_tps * plan.turn.users < READING_TPS


def largest_accepted(
    small_to_large: Sequence[T],
    plan_for: Callable[[T], Plan | None],
    accepts: Callable[[Plan], bool],
) -> tuple[T, Plan] | None:
    """A binary search, so whatever is smaller than an accepted one is taken to be accepted too."""
    plans: dict[int, Plan] = {}

    def is_rejected(index: int) -> bool:
        plan = plan_for(small_to_large[index])
        if plan and accepts(plan):
            plans[index] = plan
        return index not in plans

    last = bisect_left(range(len(small_to_large)), True, key=is_rejected) - 1
    return (small_to_large[last], plans[last]) if last in plans else None


def largest_models(machine: Machine, build: Capabilities) -> LargestModels:
    def plan_for(size: TypicalSize) -> Plan | None:
        return best_plan(PlanInputs(typical_model(size), Settings(), machine, build))

    def largest(sizes: Sequence[TypicalSize], on_gpu: bool) -> LargestModel | None:
        def accepts(plan: Plan) -> bool:
            return is_usable(plan) and not is_slow(plan) and (plan.fully_offloaded or not on_gpu)

        found = largest_accepted(sizes, plan_for, accepts)
        return LargestModel(*found) if found else None

    # Beside a full or tiny card, a dense model has to run from RAM.
    dense = largest(DENSE, on_gpu=True) or largest(DENSE, on_gpu=False)
    on_gpu, mixture = largest(MIXTURES, on_gpu=True), largest(MIXTURES, on_gpu=False)
    if on_gpu and mixture and on_gpu.size == mixture.size:
        on_gpu = None
    return LargestModels(dense, on_gpu, mixture)
