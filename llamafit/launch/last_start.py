"""Compares a launch with the last start of the same model or router."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from msgspec import structs

from llamafit.hardware.launch_record import LaunchRecord, PlannedModel, Setup
from llamafit.hardware.machine import Machine, place_name
from llamafit.launch.record import launches
from llamafit.launch.start import Launch
from llamafit.launch.wording import gpu_list
from llamafit.llamacpp.backends import HOST
from llamafit.text import and_list, plural
from llamafit.units import MIB, format_size

SomeLaunch = TypeVar("SomeLaunch", bound=Launch)

# Free memory differs a little at each start, and a plan with it.
_NOTICEABLE_SHARE = 0.05
_NOTICEABLE_BYTES = 256 * MIB
_NOTICEABLE_RAM_SHARE = 0.2
_MOST_MODELS = 3  # of a router, whose changes are named


def compare_with_last_start(launch: SomeLaunch, machine: Machine) -> SomeLaunch:
    """Return the launch with what has changed, and with a warning for what it has lost."""
    if not machine.parts or not launch.job.found.server:  # no server has listed these GPUs
        return launch
    now = launch.setup
    history = [each for each in launches() if not each.is_trial]
    earlier = [each for each in history if each.setup.key == now.key and not each.setup.is_forced]
    if not earlier:
        # Another model's start shows only that every GPU is gone, as it may have had other ones.
        is_unexplained = not (now.gpus or machine.has_cpu_only_build or _hiding_variables(launch))
        return _warn_of_gone_gpus(launch, _gone_gpus(history, now) if is_unexplained else [])
    last = earlier[-1]
    other_plans = _other_plans(last.setup, now)
    changes = [*_other_build_or_gpus(last.setup, now), *other_plans]
    if gone := _gone_gpus(earlier, now):
        launch = _warn_of_gone_gpus(launch, gone)
    elif not last.process() and (taken := _taken_memory(last, launch)):
        changes += [f"{place} had {size} more free" for place, size in taken.items()]
        held = and_list(f"{size} more of {place}" for place, size in taken.items())
        launch = launch.add_warnings(
            f"Other programs hold {held} than at the last start, when {and_list(other_plans)}."
        )
    return replace(launch, setup=structs.replace(now, changes=tuple(changes)))


def _other_build_or_gpus(before: Setup, now: Setup) -> Iterator[str]:
    if before.build and now.build and before.build != now.build:
        yield f"the build was {before.build}"
    if sorted(before.gpus) != sorted(now.gpus):
        yield f"it had {gpu_list(before.gpus)}" if before.gpus else "it had no GPU"


def _pairs(before: Setup, now: Setup) -> list[tuple[PlannedModel, PlannedModel]]:
    by_name = {model.name: model for model in before.models}
    return [(by_name[model.name], model) for model in now.models if model.name in by_name]


def _other_plans(before: Setup, now: Setup) -> list[str]:
    changed = []
    for old, new in _pairs(before, now):
        if clauses := list(_other_plan(old, new)):
            is_router = new.name != now.title
            changed.append([f"for {new.name} {and_list(clauses)}"] if is_router else clauses)
    return [clause for clauses in changed[:_MOST_MODELS] for clause in clauses]


def _other_plan(old: PlannedModel, new: PlannedModel) -> Iterator[str]:
    if abs(_context_change(old, new)) > _NOTICEABLE_SHARE:
        yield f"the context was {old.conversation_tokens:,} tokens"
    if old.slots != new.slots:
        yield f"it had {plural(old.slots, 'slot')}"
    if abs(new.ram_weight_bytes - old.ram_weight_bytes) > _NOTICEABLE_BYTES:
        if old.ram_weight_bytes:
            yield f"{format_size(old.ram_weight_bytes)} of weights were in RAM"
        else:
            yield "no weights were in RAM"


def _context_change(old: PlannedModel, new: PlannedModel) -> float:
    return new.conversation_tokens / max(old.conversation_tokens, 1) - 1


def _gone_gpus(earlier: Sequence[LaunchRecord], now: Setup) -> list[str]:
    """Name the GPUs that are missing. With none left, starts that had none either do not count."""
    had = [launch.setup.gpus for launch in earlier if launch.setup.gpus or now.gpus]
    if not had or len(had[-1]) <= len(now.gpus):  # a card in place of another is no loss
        return []
    return list((Counter(had[-1]) - Counter(now.gpus)).elements())


def _warn_of_gone_gpus(launch: SomeLaunch, gone: Sequence[str]) -> SomeLaunch:
    if not gone:
        return launch
    way_out = (
        "After a driver's update, restart the machine. Otherwise check that this build is one for "
        "the GPU, and that a container or service has access to it."
    )
    if hiding := _hiding_variables(launch):
        way_out = f"Check {and_list(hiding)}."
    return replace(launch, has_lost_gpu=True).add_warnings(
        f"An earlier start had {gpu_list(gone)}, which llama-server no longer lists. {way_out}"
    )


def _hiding_variables(launch: Launch) -> list[str]:
    return sorted(name for name in launch.job.environment if name.endswith("_VISIBLE_DEVICES"))


def _taken_memory(last: LaunchRecord, launch: Launch) -> dict[str, str]:
    """Return how much less each place has free, if a plan is the worse for it."""
    if not any(_is_worse(old, new) for old, new in _pairs(last.setup, launch.setup)):
        return {}
    before = {each.identity: each for each in last.reservations if not each.is_limited}
    taken = {}
    for now in launch.reservations:
        if now.is_limited or now.room_bytes or not (old := before.get(now.identity)):
            continue
        size_bytes = old.free_bytes - now.free_bytes
        if now.name != HOST and size_bytes > _NOTICEABLE_BYTES:
            taken[f"the {now.description}" if now.description else now.name] = size_bytes
        elif now.name == HOST and size_bytes > old.free_bytes * _NOTICEABLE_RAM_SHARE:
            taken[place_name(HOST)] = size_bytes
    return {place: format_size(size_bytes) for place, size_bytes in taken.items()}


def _is_worse(old: PlannedModel, new: PlannedModel) -> bool:
    if new.ram_weight_bytes - old.ram_weight_bytes > _NOTICEABLE_BYTES:
        return True
    return not new.context_is_given and _context_change(old, new) < -_NOTICEABLE_SHARE
