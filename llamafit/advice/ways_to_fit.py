"""Suggestions: the smallest changes to a refused command with which the model would fit."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from llamafit.advice.alternatives import Alternative, changed_command, confirm, what_it_gives
from llamafit.advice.largest_models import with_every_device
from llamafit.launch.job import Job
from llamafit.launch.steps import ModelLaunch
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.planner import choices
from llamafit.planner.plan import Plan
from llamafit.planner.search import largest_accepted
from llamafit.planner.what_if import Change, what_if
from llamafit.units import GIB, round_up

_MOST_SUGGESTIONS = 4

# The user's settings that may keep a model from fitting, each with the suggestion to drop them.
_DROPPABLE: dict[tuple[AnySetting, ...], str] = {
    (Settings.gpu_only,): "Let the model use the CPU",
    (Settings.gpu_layers,): "Let llamafit choose the layers",
    (Settings.tensor_split,): "Let llamafit split the model",
    (Settings.devices,): "Use every device",
    (Settings.override_tensor,): "Let llamafit choose the tensors to move",
    (Settings.cache_ram, Settings.ctx_checkpoints): "Let llamafit size the caches in RAM",
    (Settings.parallel,): "Let llamafit choose the slots",
    (Settings.cache_type_k, Settings.cache_type_v): "Let llamafit choose the cache type",
    (Settings.flash_attn,): "Use flash attention",
    (Settings.ubatch_size,): "Use a smaller micro-batch",
    (Settings.swa_full,): "Keep only the sliding window",
    (Settings.fit_ctx,): "Allow a shorter context",
    (Settings.model_draft, Settings.hf_repo_draft, Settings.spec_type): "Do without drafting",
}


class _Suggestion(NamedTuple):
    why: str
    change: Change
    options: tuple[tuple[str, str], ...] = ()  # of llamafit, where flags do not make the change


def commands_that_fit(launch: ModelLaunch, command: str) -> list[Alternative]:
    """Return the first few suggestions that fit. `command` is llamafit's subcommand."""
    job, plan = launch.job, launch.plan
    alternatives: list[Alternative] = []

    def add_if_it_fits(suggestions: Iterable[_Suggestion]) -> None:
        for why, change, options in suggestions:
            if len(alternatives) == _MOST_SUGGESTIONS:
                return
            if what_if(plan, change) and (outcome := confirm(launch, change)):
                text = f"{why}. That gives {what_it_gives(outcome.after)}"
                changed = changed_command(job, command, change.settings, options)
                alternatives.append(Alternative(text, outcome, changed))

    add_if_it_fits(_smaller_user_demands(plan))
    add_if_it_fits(_other_settings(job, plan))
    if not alternatives:
        add_if_it_fits([_no_settings(job, plan)])
    add_if_it_fits(_more_ram(plan))
    return alternatives


def _largest_that_fits(
    plan: Plan, values: range, change_for: Callable[[int], Change]
) -> Change | None:
    """Return the change for the largest of these values with which the model fits."""

    def plan_for(value: int) -> Plan | None:
        outcome = what_if(plan, change_for(value))
        return outcome.after if outcome else None

    if not values or not plan_for(values[0]):  # that spares most refusals the search
        return None
    larger = largest_accepted(values[1:], plan_for, lambda other: other.fits)
    return change_for(larger[0] if larger else values[0])


def _smaller_user_demands(plan: Plan) -> Iterator[_Suggestion]:
    if not (users := plan.inputs.users):
        return
    longest = users.context or choices.SHORTEST_USER_CONTEXT
    contexts = range(choices.CONTEXT_STEP, longest, choices.CONTEXT_STEP)
    shorter = _largest_that_fits(plan, contexts, lambda n: Change(users=users._replace(context=n)))
    counts = range(1, users.conversations)
    fewer = _largest_that_fits(
        plan, counts, lambda n: Change(users=users._replace(conversations=n))
    )
    for why, change in (("A shorter context for each", shorter), ("Fewer users", fewer)):
        if change and change.users:
            text = ":".join(str(part) for part in change.users if part)
            yield _Suggestion(why, change, (("--users", text),))


def _other_settings(job: Job, plan: Plan) -> Iterator[_Suggestion]:
    inputs = plan.inputs
    context = choices.given_context(inputs)
    if context and not (inputs.users and inputs.users.context):
        contexts = range(choices.CONTEXT_STEP, context, choices.CONTEXT_STEP)
        if change := _largest_that_fits(plan, contexts, lambda n: Change({Settings.ctx_size: n})):
            yield _Suggestion("A shorter context", change)
    for settings, why in _DROPPABLE.items():
        if any(map(inputs.settings.is_given, settings)):
            yield _Suggestion(why, _dropping(job, plan, settings))
    if choices.can_quantize(inputs) and inputs.settings.cache_type_k != "q4_0":
        change = Change({Settings.cache_type_k: "q4_0", Settings.cache_type_v: "q4_0"})
        yield _Suggestion("A q4_0 cache, at a cost in quality", change)


def _no_settings(job: Job, plan: Plan) -> _Suggestion:
    everything = (*(setting for group in _DROPPABLE for setting in group), Settings.ctx_size)
    return _Suggestion("Leave every choice to llamafit", _dropping(job, plan, everything))


def _dropping(job: Job, plan: Plan, settings: tuple[AnySetting, ...]) -> Change:
    machine = with_every_device(job, plan.inputs.machine) if Settings.devices in settings else None
    return Change(dict.fromkeys(settings), machine=machine)


def _more_ram(plan: Plan) -> Iterator[_Suggestion]:
    machine = plan.inputs.machine
    if machine.ram_given and plan.shortfalls == [plan.host]:
        ram_bytes = round_up(machine.ram_bytes + plan.host.short_bytes, GIB)
        why = "More RAM" if ram_bytes <= machine.ram_total_bytes else "A machine with more RAM"
        change = Change(machine=structs.replace(machine, ram_bytes=ram_bytes))
        yield _Suggestion(why, change, (("--ram", f"{ram_bytes // GIB}G"),))
