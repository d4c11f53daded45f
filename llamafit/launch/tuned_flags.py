"""The flags that `tune` found fastest, and the plan that has them.

They are preferences, not pins: the plan is solved again at each start from the memory that is
free then, and they give way to the user's flags and whenever they no longer fit.
"""

from collections.abc import Mapping
from dataclasses import replace

from llamafit import storage
from llamafit.advice import Advice, Reason, Warn
from llamafit.errors import InputError
from llamafit.hardware.machine import Machine
from llamafit.hardware.measurements import Winner
from llamafit.launch.flags import spelled_decisions
from llamafit.launch.job import Job
from llamafit.launch.probing import probed_plan
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.settings import BY_FLAG, AnySetting, Settings
from llamafit.model.sources import ModelFiles
from llamafit.planner.plan import Decision, Plan, decide
from llamafit.planner.score import reread_share

Choices = Mapping[str, str]  # flags with their values; a switch has an empty one

_LOADING = (Settings.load_mode, Settings.mmap, Settings.mlock, Settings.direct_io)
# Each flag that may be chosen, with the settings of the user's that rule it out.
_RULED_OUT_BY: dict[str, tuple[AnySetting, ...]] = {
    "-ub": (Settings.ubatch_size,),
    "--load-mode": _LOADING,
    "--mmap": _LOADING,
    "--no-mmap": _LOADING,
    "-t": (Settings.threads, Settings.threads_batch),
    "-tb": (Settings.threads, Settings.threads_batch),
    "--spec-type": (Settings.spec_type, Settings.model_draft, Settings.hf_repo_draft),
    "-sm": (Settings.split_mode, Settings.tensor_split),
}
# Quality and capacity are not traded for speed, so these stay as the planner decided.
_HELD = (
    *(Settings.cache_type_k, Settings.cache_type_v, Settings.parallel, Settings.kv_unified),
    *(Settings.cache_type_k_draft, Settings.cache_type_v_draft, Settings.mmproj_offload),
)
# These need memory of their own. For them an automatic context that fills the GPUs may shrink.
_WORTH_CONTEXT = ("--spec-type", "-sm")
_FOR_ONE_USER = ("--spec-type", "-sm")  # one conversation is timed, and several gain less
_PINNING = (("--load-mode", "none"), ("--no-mmap", ""))
_LEAST_CONTEXT_SHARE = 0.5
_MORE_SPILL = 1.1  # free memory differs a little from one start to the next
_MORE_REREAD = 0.05  # of the history: a preference may take a little of the prompt cache
_MOST_SLOWDOWN = 1.15  # by the estimate, for the weights that a preference now pushes into RAM


def words_of_choices(choices: Choices) -> list[str]:
    return [word for pair in choices.items() for word in pair if word]


def is_open(job: Job, flag: str) -> bool:
    """Whether the build has this flag and the user has left its setting to llamafit."""
    if flag not in _RULED_OUT_BY or not job.build.has(flag):
        return False
    given = {a.setting for a in job.arguments if a.value not in (None, "auto")}
    return given.isdisjoint(_RULED_OUT_BY[flag])


def winner_key(job: Job, plan: Plan) -> str:
    model, machine = plan.inputs.model, plan.inputs.machine
    unused = {device.name for device in machine.others}
    parts = [tuple(part) for part in machine.parts if part.place not in unused]
    identity = model.name, model.quant, model.size_bytes, job.server().stamp, parts
    return storage.digest(identity)


def apply_tuned_flags(job: Job, files: ModelFiles, plan: Plan) -> Plan:
    if not (plan.fits and plan.config.generates and plan.inputs.machine.parts and job.found.server):
        return plan
    winner = job.profile.profile.winners.get(winner_key(job, plan))
    if not winner:
        return plan
    choices = {
        flag: value
        for flag, value in winner.choices.items()
        if is_open(job, flag) and _suits(plan, flag, value)
    }
    if not choices:
        return plan
    tuned = plan_with(job, files, plan, choices)
    if tuned and not _is_now_slower(tuned, plan, winner):
        return tuned
    is_other_turn = tuned and winner.turn != plan.inputs.turn
    kind = Warn.TUNED_FOR_ANOTHER_TURN if is_other_turn else Warn.TUNED_FLAGS_DO_NOT_FIT
    warning = Advice(kind, flags=" ".join(words_of_choices(choices)))
    return replace(plan, warnings=(*plan.warnings, warning))


def _suits(plan: Plan, flag: str, value: str) -> bool:
    """Whether `tune` would try this choice for a plan such as this one."""
    if (flag, value) in _PINNING:
        return plan.inputs.machine.can_pin_ram
    if flag in ("-t", "-tb") and value.isdecimal():  # a CPU quota may have come since
        return int(value) <= (plan.inputs.machine.cores or int(value))
    return plan.turn.users == 1 or flag not in _FOR_ONE_USER


def _is_now_slower(tuned: Plan, plan: Plan, winner: Winner) -> bool:
    """The estimate overrules a measurement only for another turn, or once memory is tighter."""
    usual_bytes = max(plan.ram_weight_bytes, winner.ram_weight_bytes * _MORE_SPILL)
    is_as_timed = tuned.ram_weight_bytes <= usual_bytes and winner.turn == plan.inputs.turn
    slowdown = tuned.speed.turn_seconds / plan.speed.turn_seconds
    return not is_as_timed and slowdown > _MOST_SLOWDOWN


def plan_with(
    job: Job, files: ModelFiles, base: Plan, choices: Choices, machine: Machine | None = None
) -> Plan | None:
    """The base plan solved again with these flags. None: it does not fit, or gives something up.

    `machine` stands in for the base plan's, which then lends its context as it is."""
    # As a ceiling, an automatic context keeps the room that it leaves on a card. A pin would not.
    fixes_context = bool(machine or base.ram_weight_bytes)
    fixed = (*_HELD, Settings.ctx_size) if fixes_context else _HELD
    held = [(d, argument) for d, argument in spelled_decisions(base) if d.setting in fixed]
    try:
        chosen = [_argument(flag, value) for flag, value in choices.items()]
    except ValueError:  # a profile that was edited
        return None
    tuned = [decide(a.setting, a.value, Reason.TUNED) for a in chosen if a.setting]
    settings = base.inputs.settings.changed({d.setting: d.value for d in tuned})
    narrowed = replace(
        base.inputs,
        settings=settings.changed({decision.setting: decision.value for decision, _ in held}),
        machine=machine or base.inputs.machine,
        longest_context=base.context,
    )
    arguments = [*job.arguments, *(argument for _, argument in held), *chosen]
    # With --force a refusal would be lost, and the server would fail at its start.
    job = replace(job, arguments=arguments).without_force()
    try:
        plan = probed_plan(job, files, narrowed)
    except InputError:  # the probe refused these flags
        return None
    if not _is_as_good(plan, base, choices):
        return None
    inputs = replace(plan.inputs, settings=settings, longest_context=base.inputs.longest_context)
    return replace(plan, inputs=inputs, decisions=_decisions(plan, base, tuned))


def _is_as_good(plan: Plan, base: Plan, choices: Choices) -> bool:
    may_shrink = any(flag in choices for flag in _WORTH_CONTEXT)
    least_context = base.context * _LEAST_CONTEXT_SHARE if may_shrink else base.context
    if "-ub" in choices and int(choices["-ub"]) != plan.config.ubatch:
        return False  # the user's -b or -c is smaller
    if plan.config.paging and not base.config.paging:
        return False
    keeps_caches = reread_share(plan) <= reread_share(base) + _MORE_REREAD
    return plan.fits and plan.context >= least_context and keeps_caches


def _decisions(plan: Plan, base: Plan, tuned: list[Decision]) -> tuple[Decision, ...]:
    """What was held looks like a pin to the second plan. Only the base plan knows its reason."""
    same = (*_HELD, Settings.ctx_size) if plan.context == base.context else _HELD
    held = [decision for decision in base.decisions if decision.setting in same]
    latest = {decision.setting: decision for decision in (*plan.decisions, *held, *tuned)}
    order = {decision.setting: index for index, decision in enumerate(base.decisions)}
    return tuple(sorted(latest.values(), key=lambda d: order.get(d.setting, len(order))))


def _argument(name: str, value: str) -> Argument:
    flag = BY_FLAG[name]
    if flag.read:
        return Argument((name, value), flag, flag.read(value))
    return Argument((name,), flag, name not in flag.off_flags)
