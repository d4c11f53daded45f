"""The list of the flags that llamafit chose, each beside its reason."""

from collections.abc import Iterable
from typing import NamedTuple

from llamafit.advice import Reason
from llamafit.launch.flags import spelled_decisions
from llamafit.llamacpp.settings import Settings
from llamafit.planner.plan import Decision, Plan
from llamafit.report.page import HEADING, Page, styled
from llamafit.report.reasons import explained_flags, short_reason

_LABEL_WIDTH = 21
_LISTS = (Settings.override_tensor, Settings.tensor_split, Settings.devices)
# Each of these is set because of another flag, and shares that one's line.
_FOLLOWS = {
    Settings.cache_type_v: Settings.cache_type_k,
    Settings.cache_type_v_draft: Settings.cache_type_k_draft,
    Settings.batch_size: Settings.ubatch_size,
    Settings.kv_unified: Settings.parallel,
    Settings.checkpoint_min_step: Settings.ctx_checkpoints,
    Settings.checkpoint_every: Settings.ctx_checkpoints,
}


class FlagLine(NamedTuple):
    label: str
    reason: str
    gave_something_up: bool = True


def show_every_flag(page: Page, plan: Plan) -> None:
    flags = explained_flags(plan)
    show_flags(page, [FlagLine(f"{f} {value or ''}".strip(), why) for f, value, why in flags])


def changed_flags(plan: Plan) -> list[FlagLine]:
    """Those that differ from the server's default. A long value is left to the command."""
    spelled = spelled_decisions(plan)
    words = {decision.setting: list(argument.words) for decision, argument in spelled}
    for follower, leader in _FOLLOWS.items():
        if follower in words and leader in words:
            words[leader] += words.pop(follower)
    lines: list[FlagLine] = []
    for decision, _ in spelled:
        if decision.setting in words and not _needs_no_line(plan, decision):
            label = " ".join(words[decision.setting])
            if len(label) > _LABEL_WIDTH and decision.setting in _LISTS:
                label = f"{words[decision.setting][0]} ..."
            gave_up = "rejected" in decision.reason.facts or decision.reason.kind is Reason.TUNED
            reason = short_reason(plan, decision)
            if lines and lines[-1].reason == reason:
                label = f"{lines.pop().label} {label}"
            lines.append(FlagLine(label, reason, gave_up))
    return lines


def _needs_no_line(plan: Plan, decision: Decision) -> bool:
    build = plan.inputs.build
    defaults = {
        Settings.cache_type_k: "f16",
        Settings.cache_type_v: "f16",
        Settings.kv_unified: True,
        Settings.cache_ram: build.default_cache_ram_mib,
        Settings.override_tensor: (),  # ^no-pipeline$ has its reason under the command
    }
    if decision.setting is Settings.parallel:
        return plan.candidate.kv_unified and plan.candidate.slots == build.default_slots
    if decision.setting is Settings.ctx_checkpoints and not plan.snapshot.checkpoint_bytes:
        return plan.limits.checkpoints == build.default_checkpoints
    return decision.setting in defaults and decision.value == defaults[decision.setting]


def show_flags(page: Page, lines: Iterable[FlagLine], is_all: bool = True) -> None:
    for index, (label, reason, _) in enumerate(lines):
        if not index:
            page.heading("Chosen flags" if is_all else "Some of the chosen flags")
        if len(label) > _LABEL_WIDTH:
            page.line(f"  {label}", HEADING)
            label = ""
        page.prose(reason, label=styled(label.ljust(_LABEL_WIDTH + 1), HEADING))
