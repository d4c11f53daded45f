"""The warnings that a conversation will be read again, each with what that costs."""

from collections.abc import Callable

from llamafit.advice import Warn
from llamafit.planner.warnings import RereadCost
from llamafit.report.words import duration
from llamafit.text import plural


def _cache_ram_too_small(mib: int, needed_mib: int, cost: RereadCost) -> str:
    return (
        f"With --cache-ram {mib}, {_lost_conversation(cost)} "
        f"A full one needs --cache-ram {needed_mib}."
    )


def _checkpoints_crowd_prompt_cache(count: int, cost: RereadCost) -> str:
    return (
        f"--ctx-checkpoints {count} leaves too little RAM for the prompt cache, so "
        f"{_lost_conversation(cost)} Leave the flag out."
    )


def _no_ram_for_conversation(cost: RereadCost) -> str:
    return (
        f"RAM has too little room for the prompt cache, so "
        f"{_lost_conversation(cost)} A shorter context needs less."
    )


def _lost_conversation(cost: RereadCost) -> str:
    length = f" of over {cost.saved_tokens:,} tokens" if cost.saved_tokens else ""
    return (
        f"a conversation{length} is read again after another request has used its slot. "
        f"That takes up to {duration(cost.seconds)}."
    )


def _too_few_checkpoints(count: int, seconds: float) -> str:
    return f"With --ctx-checkpoints {count}, {_lost_history(count, seconds)} Leave the flag out."


def _no_ram_for_checkpoints(count: int, seconds: float) -> str:
    room = f"only {plural(count, 'checkpoint')}" if count else "no checkpoint"
    return f"RAM has room for {room}, so {_lost_history(count, seconds)}"


def _lost_history(checkpoints: int, seconds: float) -> str:
    when = "at most turns" if checkpoints < 2 else "when an older message changes"
    return f"this model reads its whole history again {when}. That takes up to {duration(seconds)}."


REREADING: dict[Warn, Callable[..., str]] = {
    Warn.CACHE_RAM_TOO_SMALL: _cache_ram_too_small,
    Warn.CHECKPOINTS_CROWD_PROMPT_CACHE: _checkpoints_crowd_prompt_cache,
    Warn.NO_RAM_FOR_CONVERSATION: _no_ram_for_conversation,
    Warn.TOO_FEW_CHECKPOINTS: _too_few_checkpoints,
    Warn.NO_RAM_FOR_CHECKPOINTS: _no_ram_for_checkpoints,
}
