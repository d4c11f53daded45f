"""What a machine can run: the largest dense model and mixture of experts, fast or at all."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from llamafit.advice import Advice
from llamafit.hardware.machine import Machine
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.model.typical import DENSE, MIXTURES, TypicalSize, typical_model
from llamafit.options import Options
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan, largest_accepted
from llamafit.turn import Turn

READING_TPS = 7  # tokens a second; a slower reply keeps its reader waiting


class LargestModel(NamedTuple):
    size: TypicalSize
    plan: Plan


class LargestModels(NamedTuple):
    """From the largest that runs well on the GPU alone, to the largest that fits at all."""

    dense: list[LargestModel]
    mixtures: list[LargestModel]
    warnings: tuple[Advice, ...] = ()  # of what keeps them smaller than the hardware would


def largest_fast(models: Sequence[LargestModel]) -> LargestModel | None:
    """A dense model with weights in RAM loses too much speed to count."""
    fast = (m for m in reversed(models) if not is_slow(m.plan))
    return next((m for m in fast if m.size.active_billions or m.plan.fully_offloaded), None)


def is_usable(plan: Plan) -> bool:
    """Whether the plan is all in memory, and has the context that was given or a useful one."""
    wanted = choices.given_context(plan.inputs) or choices.minimum_context(plan.inputs)
    return plan.fits and not plan.paged_bytes and plan.context >= wanted


def is_slow(plan: Plan) -> bool:
    return plan.config.generates and plan.speed.generation_tps * plan.turn.users < READING_TPS


def largest_models(machine: Machine, build: Capabilities, options: Options) -> LargestModels:
    """Of the options, --gpu-only, --turn and --users count."""

    @cache
    def plan_for(size: TypicalSize) -> Plan | None:
        inputs = PlanInputs(
            typical_model(size),
            Settings().changed({Settings.gpu_only: options.gpu_only}),
            machine,
            build,
            turn=options.turn or Turn(),
            turn_is_given=options.turn is not None,
            users=options.users,
        )
        return best_plan(inputs)

    def runs_well(plan: Plan) -> bool:
        return is_usable(plan) and not is_slow(plan)

    def runs_well_on_gpu(plan: Plan) -> bool:
        return runs_well(plan) and plan.fully_offloaded

    def largest(sizes: Sequence[TypicalSize], *goals: Callable[[Plan], bool]) -> list[LargestModel]:
        plans = {}  # by size, since one model may be the largest for several goals
        for goal in goals:
            if found := largest_accepted(sizes, plan_for, goal):
                size, plan = found
                plans[size] = plan
        return [LargestModel(size, plans[size]) for size in sorted(plans)]

    return LargestModels(
        largest(DENSE, runs_well_on_gpu, is_usable),
        largest(MIXTURES, runs_well_on_gpu, runs_well, is_usable),
    )
