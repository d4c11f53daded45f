"""Changes to the user's own settings: the smallest that would fit, or that would be faster."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from llamafit.advice import Advice, Suggest
from llamafit.llamacpp.settings import AnySetting, Changes, Settings
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan, largest_accepted
from llamafit.planner.tight_lines import best_plan_for_line
from llamafit.units import GIB, round_up

_MOST_SUGGESTIONS = 4
_PLACING = (Settings.gpu_layers, Settings.override_tensor, Settings.tensor_split)
_LEAST_SPEEDUP = 1.15

# The user's settings that may keep a model from fitting, each with the suggestion to drop them.
_DROPPABLE: dict[tuple[AnySetting, ...], Suggest] = {
    (Settings.gpu_only,): Suggest.ALLOW_CPU,
    (Settings.gpu_layers,): Suggest.AUTO_LAYERS,
    (Settings.tensor_split,): Suggest.AUTO_SPLIT,
    (Settings.devices,): Suggest.ALL_DEVICES,
    (Settings.override_tensor,): Suggest.AUTO_OVERRIDES,
    (Settings.cache_ram, Settings.ctx_checkpoints): Suggest.AUTO_RAM_CACHES,
    (Settings.parallel,): Suggest.AUTO_SLOTS,
    (Settings.cache_type_k, Settings.cache_type_v): Suggest.AUTO_CACHE_TYPE,
    (Settings.flash_attn,): Suggest.FLASH_ATTENTION,
    (Settings.ubatch_size,): Suggest.SMALLER_UBATCH,
    (Settings.swa_full,): Suggest.SLIDING_WINDOW_ONLY,
    (Settings.fit_ctx,): Suggest.NO_MINIMUM_CONTEXT,
    (Settings.model_draft, Settings.hf_repo_draft, Settings.spec_type): Suggest.NO_DRAFT,
}


def best_plan_with(inputs: PlanInputs, changes: Changes) -> Plan | None:
    return best_plan_for_line(inputs.change_settings(changes))


def _largest_that_fits(values: range, plan_for: Callable[[int], Plan | None]) -> Plan | None:
    """The plan for the largest of these values that fits."""
    if not values or not (smallest := plan_for(values[0])):
        return None
    larger = largest_accepted(values[1:], plan_for, lambda plan: True)
    return larger[1] if larger else smallest


def suggestions(plan: Plan) -> list[Advice]:
    """The smallest changes that make the model fit, each with its plan."""
    found = list(_for_users(plan.inputs))
    for kind, changes in _possible_changes(plan.inputs):
        if fitting := best_plan_with(plan.inputs, changes):
            found.append(Advice(kind, changes=changes, plan=fitting))
    if not found:
        everything: dict[AnySetting, Any] = dict.fromkeys(
            key for keys in _DROPPABLE for key in keys
        )
        if fitting := best_plan_with(
            plan.inputs, changes := everything | {Settings.ctx_size: None}
        ):
            found.append(Advice(Suggest.AUTO_EVERYTHING, changes=changes, plan=fitting))
    return [*found, *_more_ram(plan)][:_MOST_SUGGESTIONS]


def _possible_changes(inputs: PlanInputs) -> Iterator[tuple[Suggest, dict[AnySetting, Any]]]:
    settings = inputs.settings
    context = choices.given_context(inputs)
    if context and not (inputs.users and inputs.users.context):
        shorter = range(choices.CONTEXT_STEP, context, choices.CONTEXT_STEP)
        if plan := _largest_that_fits(
            shorter, lambda c: best_plan_with(inputs, {Settings.ctx_size: c})
        ):
            yield Suggest.SHORTER_CONTEXT, {Settings.ctx_size: plan.candidate.context}
    for keys, kind in _DROPPABLE.items():
        if any(map(settings.is_given, keys)):
            yield kind, dict.fromkeys(keys)
    if choices.can_quantize(inputs) and settings.cache_type_k != "q4_0":
        yield (
            Suggest.Q4_CACHE,
            {Settings.cache_type_k: "q4_0", Settings.cache_type_v: "q4_0"},
        )


def _for_users(inputs: PlanInputs) -> Iterator[Advice]:
    users = inputs.users
    if not users:
        return

    def plan_for(**changes: int) -> Plan | None:
        return best_plan(replace(inputs, users=users._replace(**changes)))

    longest = users.context or choices.SHORTEST_USER_CONTEXT
    shorter = range(choices.CONTEXT_STEP, longest, choices.CONTEXT_STEP)
    fewer = range(1, users.conversations)
    for kind, plan in (
        (
            Suggest.SHORTER_USER_CONTEXT,
            _largest_that_fits(shorter, lambda tokens: plan_for(context=tokens)),
        ),
        (
            Suggest.FEWER_USERS,
            _largest_that_fits(fewer, lambda count: plan_for(conversations=count)),
        ),
    ):
        if plan and (fitting := plan.inputs.users):
            text = ":".join(str(part) for part in fitting if part)
            yield Advice(kind, options=[("--users", text)], plan=plan)


def _more_ram(plan: Plan) -> Iterator[Advice]:
    machine = plan.inputs.machine
    if machine.ram_given and plan.shortfalls == [plan.host]:
        ram_bytes = round_up(machine.ram_bytes + plan.host.short_bytes, GIB)
        larger = replace(plan.inputs, machine=structs.replace(machine, ram_bytes=ram_bytes))
        kind = Suggest.MORE_RAM if ram_bytes <= machine.ram_total_bytes else Suggest.LARGER_MACHINE
        if fitting := best_plan(larger):
            yield Advice(kind, options=[("--ram", f"{ram_bytes // GIB}G")], plan=fitting)


def faster_placement(plan: Plan) -> Advice | None:
    """For a plan that fits: the suggestion to drop the user's own layers, if those slow it."""
    settings = plan.inputs.settings
    given = [setting for setting in _PLACING if settings.is_given(setting)]
    if not given or not plan.fits or not plan.ram_weight_bytes or settings.gpu_layers == 0:
        return None
    changes: Changes = dict.fromkeys(given)
    other = best_plan_with(plan.inputs, changes)
    if other and other.speedup_over(plan) >= _LEAST_SPEEDUP:
        return Advice(Suggest.AUTO_LAYERS, changes=changes, plan=other)
    return None
