"""Applies the flags that `tune` found fastest to a plan.

Unlike user settings, tuned flags are optional. Each start plans again from the memory that is free
then, and drops a tuned flag if the user gave that setting or if it no longer fits.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from llamafit import storage
from llamafit.errors import InputError
from llamafit.hardware.machine import Machine
from llamafit.hardware.measurements import Winner
from llamafit.launch.confirm import confirm_plan
from llamafit.launch.draft_checks import draft_would_abort
from llamafit.launch.flags import spelled_decisions
from llamafit.launch.job import Job
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.settings import BY_FLAG, MTP_SETTINGS, AnySetting, Settings
from llamafit.memory.late_graphs import has_room_for_shift
from llamafit.model.drafts import kind_of
from llamafit.model.files import read_local
from llamafit.model.shape import Model, read_model
from llamafit.planner.plan import Decision, Importance, Plan
from llamafit.planner.score import penalized_reread_tokens

log = logging.getLogger(__name__)

Choices = Mapping[str, str]  # flags with their values; a switch has an empty one

_TUNED = "`llamafit tune` measured this to be fastest here."

NO_MTP: Choices = {"--spec-type": "none"}
DRAFT_FLAGS = ("--spec-type", "-md", "--spec-draft-n-max", "--spec-draft-n-ubatch")

_DRAFTING = (Settings.spec_type, Settings.model_draft, Settings.hf_repo_draft)
_EXPERT_CACHE = (Settings.moe_cache_mib, Settings.split_mode)
_LOADING = (Settings.load_mode, Settings.mmap, Settings.mlock, Settings.direct_io)
# Each flag that `tune` may choose, with the user settings that rule it out.
_RULED_OUT_BY: dict[str, tuple[AnySetting, ...]] = {
    "-ub": (Settings.ubatch_size,),
    "--load-mode": _LOADING,
    "--mmap": _LOADING,
    "--no-mmap": _LOADING,
    "-t": (Settings.threads, Settings.threads_batch),
    "-tb": (Settings.threads, Settings.threads_batch),
    "--spec-type": _DRAFTING,
    "-md": _DRAFTING,
    "--spec-draft-n-max": (*_DRAFTING, Settings.draft_max),
    "--spec-draft-n-ubatch": (*_DRAFTING, Settings.ubatch_size_draft),
    "--cpu-moe": (*_EXPERT_CACHE, Settings.override_tensor),
    "--moe-cache-mib": _EXPERT_CACHE,
    "--moe-cache-cpu-share": (*_EXPERT_CACHE, Settings.moe_cache_cpu_share),
    "-sm": (Settings.split_mode, Settings.tensor_split),
}
# Tuning must not trade quality or capacity for speed, so these keep the planner's values.
_KEPT_SETTINGS = (
    Settings.cache_type_k,
    Settings.cache_type_v,
    Settings.cache_type_k_draft,
    Settings.cache_type_v_draft,
    Settings.mmproj_offload,
)
# These are kept together, since a -c alone would be divided into other slots.
_CONTEXT = (Settings.ctx_size, Settings.parallel, Settings.kv_unified, Settings.cache_idle_slots)
# These need extra memory, so an automatic context may shrink for them.
_NEED_MEMORY = ("--spec-type", "-sm")
# One conversation is timed, and several gain less.
_FOR_ONE_USER = (*DRAFT_FLAGS, "-sm")
_PINNED_RAM_FLAGS = (("--load-mode", "none"), ("--no-mmap", ""))
_MIN_CONTEXT_SHARE = 0.5
_RAM_WEIGHTS_TOLERANCE = 1.1  # free memory differs a little from one start to the next
_REREAD_TOLERANCE = 0.04  # of a conversation; tuned flags may shrink the caches in RAM a little
_MAX_SLOWDOWN = 1.15  # estimated, when tuned flags now move more weights to RAM


def apply_tuned_flags(job: Job, plan: Plan) -> Plan:
    """Return the plan with its tuned flags, or with a warning if they no longer fit or help."""
    if not (plan.fits and plan.config.generates and plan.inputs.machine.parts and job.found.server):
        return plan
    if plan.is_tight:  # they would take what is left of the margin
        return plan
    winner = job.profile.profile.winners.get(winner_key(job, plan))
    if not winner:
        return plan
    choices = {
        flag: value
        for flag, value in winner.choices.items()
        if may_tune(job, flag) and _is_applicable(plan, flag, value)
    }
    if not choices:
        return plan
    if plan.chooses_mtp and NO_MTP.items() <= choices.items():  # take back what MTP cost
        plan = confirm_plan(job, plan.inputs, plan.search_limits._replace(may_choose_mtp=False))
    tuned = replan_with_flags(job, plan, choices)
    flags = " ".join(words_of_choices(choices))
    if tuned and not _is_now_slower(tuned, plan, winner):
        log.debug("tuned flags: using %s", flags)
        return tuned
    log.debug("tuned flags: %s would %s", flags, "be slower" if tuned else "not fit")
    if tuned and winner.turn != plan.inputs.turn:
        why = " for another turn, and this one should be slower with it"
    else:
        why = ", for which this plan has no room"
    return plan.add_warning(f"`llamafit tune` chose {flags}{why}. It is left out.")


def winner_key(job: Job, plan: Plan) -> str:
    """The profile's key for the tuned flags of this model, build and hardware."""
    model, machine = plan.inputs.model, plan.inputs.machine
    unused = {device.name for device in machine.others}
    parts = [tuple(part) for part in machine.parts if part.place not in unused]
    identity = model.name, model.quant, model.size_bytes, job.server().speed_stamp, parts
    return storage.digest(identity)


def may_tune(job: Job, flag: str) -> bool:
    """True if the build has this flag and the user has left its setting to llamafit."""
    if flag not in _RULED_OUT_BY or not job.build.has(flag):
        return False
    given = {a.setting for a in job.arguments if a.value not in (None, "auto")}
    return given.isdisjoint(_RULED_OUT_BY[flag])


def _is_applicable(plan: Plan, flag: str, value: str) -> bool:
    """True if `tune` would try this choice for a plan such as this one."""
    if (flag, value) in _PINNED_RAM_FLAGS:
        return plan.inputs.machine.can_pin_ram
    if flag in ("-t", "-tb") and value.isdecimal():  # a CPU quota may have been set since
        return int(value) <= (plan.inputs.machine.cores or int(value))
    return plan.turn.users == 1 or flag not in _FOR_ONE_USER


def _is_now_slower(tuned: Plan, plan: Plan, winner: Winner) -> bool:
    """True if the estimate overrules the measurement. It may for another turn or with less VRAM."""
    usual_bytes = max(plan.ram_weight_bytes, winner.ram_weight_bytes * _RAM_WEIGHTS_TOLERANCE)
    is_as_timed = tuned.ram_weight_bytes <= usual_bytes and winner.turn == plan.inputs.turn
    slowdown = tuned.speed.turn_seconds / plan.speed.turn_seconds
    return not is_as_timed and slowdown > _MAX_SLOWDOWN


def replan_with_flags(
    job: Job, base: Plan, choices: Choices, machine: Machine | None = None
) -> Plan | None:
    """Plans again with these flags. None if that does not fit, or loses context or cache space.

    If `machine` is given, it replaces the base plan's machine, and the context stays the same."""
    # Pass an automatic context as an upper limit where possible. It then keeps the room that it
    # leaves free on a GPU, which a user setting would not.
    fixes_context = bool(machine or base.ram_weight_bytes)
    fixed = _kept_settings(choices, with_context=fixes_context)
    kept = [(d, argument) for d, argument in spelled_decisions(base) if d.setting in fixed]
    try:
        chosen = [_argument(flag, value) for flag, value in choices.items()]
        draft = _read_draft(choices) if "-md" in choices else base.inputs.draft
    except (ValueError, InputError):  # the profile was edited by hand, or the draft is gone
        return None
    tuned = [Decision(a.row, a.value, _TUNED, Importance.SURPRISING) for a in chosen if a.row]
    settings = base.inputs.settings.changed({d.setting: d.value for d in tuned})
    narrowed = replace(
        base.inputs,
        settings=settings.changed({decision.setting: decision.value for decision, _ in kept}),
        machine=machine or base.inputs.machine,
        keeps_chosen_types=has_room_for_shift(base.config),
        draft=draft,
        draft_path=choices.get("-md", base.inputs.draft_path),
    )
    if draft_would_abort(narrowed):  # `tune` may have timed -sm tensor without this draft
        return None
    limits = base.search_limits._replace(longest_context=base.base_context, may_choose_mtp=False)
    arguments = [*job.arguments, *(argument for _, argument in kept), *chosen]
    # Turn --force off: it would hide a refusal by the probe, and the server would fail to start.
    job = replace(job, arguments=arguments).without_force()
    try:
        plan = confirm_plan(job, narrowed, limits)
    except InputError:  # the probe refused these flags
        return None
    if not _is_as_good(plan, base, choices):
        return None
    has_tuned_draft = "--spec-type" in choices and plan.config.speculation
    if has_tuned_draft and not plan.inputs.build.drafts_keep_logprobs:
        plan = plan.add_warning(
            "With a draft, this build reports false logprobs; builds from 11776 do not. "
            "If you need them, give --spec-type none."
        )
    inputs = replace(plan.inputs, settings=settings)
    has_same_context = (plan.context, plan.base_context) == (base.context, base.base_context)
    same = _kept_settings(choices, with_context=has_same_context)
    return replace(plan, inputs=inputs, decisions=_merge_decisions(plan, base, tuned, same))


def _kept_settings(choices: Choices, with_context: bool) -> list[AnySetting]:
    """The settings that keep the values of the base plan."""
    kept: list[AnySetting] = [*_KEPT_SETTINGS]
    if with_context:
        kept += _CONTEXT
    if "--spec-type" not in choices:
        kept += MTP_SETTINGS
    return kept


def _needs_memory(choices: Choices) -> bool:
    return any(choices.get(flag, "none") != "none" for flag in _NEED_MEMORY)


def _read_draft(choices: Choices) -> Model:
    draft = read_model(choices["-md"], read_local(choices["-md"]).header)
    if kind_of(draft) != choices.get("--spec-type"):
        raise ValueError("another file has taken the draft's name")
    return draft


def _is_as_good(plan: Plan, base: Plan, choices: Choices) -> bool:
    """True if the plan fits, and keeps enough of the base plan's context and caches."""
    min_tokens = base.conversation_tokens * (_MIN_CONTEXT_SHARE if _needs_memory(choices) else 1)
    if plan.base_context < plan.context:  # it has further slots, so each is long enough
        min_tokens = 0
    if "-ub" in choices and int(choices["-ub"]) != plan.config.ubatch:
        return False  # the user's -b or -c is smaller
    if plan.config.paging and not base.config.paging:
        return False
    if "--moe-cache-mib" in choices and not plan.fully_offloaded:
        return False  # the cache was sized for more free VRAM, or a shorter context
    more_reread = penalized_reread_tokens(plan) - penalized_reread_tokens(base)
    keeps_caches = more_reread <= _REREAD_TOLERANCE * base.conversation_tokens
    return plan.fits and plan.conversation_tokens >= min_tokens and keeps_caches


def _merge_decisions(
    plan: Plan, base: Plan, tuned: list[Decision], same: list[AnySetting]
) -> tuple[Decision, ...]:
    """The merged decisions. `plan` saw the kept settings as given, so `base` has their reasons."""
    kept = [decision for decision in base.decisions if decision.setting in same]
    is_automatic = any(decision.setting is Settings.ctx_size for decision in plan.decisions)
    if is_automatic and Settings.ctx_size not in same and plan.base_context == base.base_context:
        why = "Each slot has as much as it would without the tuned flags."
        kept.append(Decision(Settings.ctx_size, plan.context, why))
    latest = {decision.setting: decision for decision in (*plan.decisions, *kept, *tuned)}
    order = {decision.setting: index for index, decision in enumerate(base.decisions)}
    return tuple(sorted(latest.values(), key=lambda d: order.get(d.setting, len(order))))


def _argument(name: str, value: str) -> Argument:
    row = BY_FLAG[name]
    words = (name, value) if row.read else (name,)
    return Argument(words, row, row.value_of(words))


def words_of_choices(choices: Choices) -> list[str]:
    return [word for pair in choices.items() for word in pair if word]
