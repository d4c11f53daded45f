"""What a machine can run: the largest dense model and mixture of experts, fast or at all."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from llamafit.advice.busy_cards import after_closing, busy_cards, closing_would
from llamafit.hardware.machine import Machine
from llamafit.launch.job import Job
from llamafit.launch.probing import relist_devices
from llamafit.llamacpp.settings import Settings
from llamafit.model.quants import Q4_K_M
from llamafit.model.shape import Model
from llamafit.model.typical import DENSE, MIXTURES, TypicalSize, typical_model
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
    warnings: tuple[str, ...] = ()  # of what keeps them smaller than the hardware would


def is_usable(plan: Plan) -> bool:
    """True if the plan is all in memory, and has the context that was given or a useful one."""
    wanted = choices.given_context(plan.inputs) or choices.minimum_context(plan.inputs)
    return plan.fits and not plan.paged_bytes and plan.context >= wanted


def is_slow(plan: Plan) -> bool:
    return plan.config.generates and plan.speed.generation_tps * plan.turn.users < READING_TPS


def runs_well(plan: Plan) -> bool:
    return is_usable(plan) and not is_slow(plan)


def lacks_memory(plan: Plan) -> bool:
    """True if the plan is refused, or reads experts from disk."""
    return plan.is_refused or bool(plan.paged_bytes)


def runs_poorly(plan: Plan) -> bool:
    return lacks_memory(plan) or is_slow(plan)


def plan_without_flags(job: Job, model: Model, machine: Machine) -> Plan | None:
    """Plan a model with llamafit's options, such as --gpu-only, but none of the server's flags."""
    options = job.options
    inputs = PlanInputs(
        model,
        Settings().changed({Settings.gpu_only: options.gpu_only}),
        machine,
        job.build,
        turn=options.turn or Turn(),
        turn_is_given=options.turn is not None,
        users=options.users,
    )
    return best_plan(inputs)


def what_machine_can_run(job: Job, machine: Machine) -> LargestModels:
    """Return the largest models, with a warning if other programs keep a larger one out."""
    largest = _largest_models(job, machine)
    if cards := busy_cards(machine):
        idle = _largest_models(job, after_closing(machine, cards))
        now, then = _largest_fast(largest.dense), _largest_fast(idle.dense)
        if then and (not now or then.size > now.size):
            gain = f"make room for a dense model of {then.size.billions}B"
            return largest._replace(warnings=(closing_would(cards, gain),))
    return largest


def smaller_model_sentence(job: Job, plan: Plan) -> str | None:
    """Name the sizes that run well in place of the plan's model. Return None if there is none."""
    model = plan.inputs.model
    largest = _largest_models(job, plan.inputs.machine)
    dense, mixture = _largest_fast(largest.dense), _largest_fast(largest.mixtures)
    sizes = []
    if dense and dense.plan.inputs.model.size_bytes < model.size_bytes:
        sizes.append(f"a dense one of up to {dense.size.billions}B parameters")
    if mixture:  # it may be larger, and yet faster
        sizes.append(f"a mixture of experts of up to {mixture.size.billions}B")
    if not sizes:
        return None
    return f"Another model runs well here: {', or '.join(sizes)}, at {Q4_K_M.name}."


def with_every_device(job: Job, machine: Machine) -> Machine:
    """Return the machine as it is without the user's --device."""
    if job.settings.devices is None:
        return machine
    return relist_devices(job.change_settings({Settings.devices: None}), machine, machine.as_listed)


def _largest_fast(models: Sequence[LargestModel]) -> LargestModel | None:
    """A dense model with weights in RAM loses too much speed to count."""
    for model in reversed(models):
        if not is_slow(model.plan) and (model.size.active_billions or model.plan.fully_offloaded):
            return model
    return None


def _largest_models(job: Job, machine: Machine) -> LargestModels:
    @cache
    def plan_for(size: TypicalSize) -> Plan | None:
        return plan_without_flags(job, typical_model(size), machine)

    def largest(sizes: Sequence[TypicalSize], *goals: Callable[[Plan], bool]) -> list[LargestModel]:
        plans = {}  # by size, since one model may be the largest for several goals
        for goal in goals:
            if winner := largest_accepted(sizes, plan_for, goal):
                size, plan = winner
                plans[size] = plan
        return [LargestModel(size, plans[size]) for size in sorted(plans)]

    def runs_well_on_gpu(plan: Plan) -> bool:
        return runs_well(plan) and plan.fully_offloaded

    return LargestModels(
        largest(DENSE, runs_well_on_gpu, is_usable),
        largest(MIXTURES, runs_well_on_gpu, runs_well, is_usable),
    )
