"""The list of the flags that llamafit chose, each beside its reason."""

from collections.abc import Iterable
from typing import NamedTuple

from llamafit.advice.advise import Advice
from llamafit.launch.flags import spelled_decisions
from llamafit.llamacpp.settings import Settings
from llamafit.planner.plan import Importance, Plan
from llamafit.report.arithmetic import arithmetic
from llamafit.report.page import HEADING, Page, styled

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


class ExplainedFlag(NamedTuple):
    flag: str
    value: str | None
    reason: str


class FlagLine(NamedTuple):
    label: str
    reason: str
    importance: Importance = Importance.USUAL


def explained_flags(advice: Advice) -> list[ExplainedFlag]:
    """Return every flag with its reason, what another value would give, and its arithmetic."""
    plan, flags = advice.launch.plan, []
    for decision, argument in spelled_decisions(plan):
        flag, *values = argument.words
        comparison = advice.comparisons.get(decision.setting)
        reason = " ".join(filter(None, (decision.reason, comparison, arithmetic(plan, decision))))
        flags.append(ExplainedFlag(flag, values[0] if values else None, reason))
    return flags


def detailed_lines(advice: Advice) -> list[FlagLine]:
    flags = explained_flags(advice)
    return [FlagLine(f"{flag} {value or ''}".strip(), reason) for flag, value, reason in flags]


def short_lines(plan: Plan) -> list[FlagLine]:
    """Return a line for each decision that is not routine. A long value is left to the command."""
    spelled = spelled_decisions(plan)
    words = {decision.setting: list(argument.words) for decision, argument in spelled}
    for follower, leader in _FOLLOWS.items():
        if follower in words and leader in words:
            words[leader] += words.pop(follower)
    lines: list[FlagLine] = []
    for decision, _ in spelled:
        if decision.setting not in words or decision.importance is Importance.ROUTINE:
            continue
        label = " ".join(words[decision.setting])
        if len(label) > _LABEL_WIDTH and decision.setting in _LISTS:
            label = f"{words[decision.setting][0]} ..."
        if lines and lines[-1].reason == decision.reason:
            label = f"{lines.pop().label} {label}"
        lines.append(FlagLine(label, decision.reason, decision.importance))
    return lines


def show_flags(page: Page, lines: Iterable[FlagLine], is_all: bool) -> None:
    for index, (label, reason, _) in enumerate(lines):
        if not index:
            page.heading("Chosen flags" if is_all else "Some of the chosen flags")
        if len(label) > _LABEL_WIDTH:
            page.line(f"  {label}", HEADING)
            label = ""
        page.prose(reason, label=styled(label.ljust(_LABEL_WIDTH + 1), HEADING))
