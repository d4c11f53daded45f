"""Shortens the turn that is timed, where the user's own would leave no time to compare plans."""

from collections.abc import Iterator

from llamafit.core.turn import Turn
from llamafit.launch.tuning.stopwatch import Timing

SHORTEST_PROMPT = 64
_SHORTEST_REPLY = 16
_ENOUGH_REPLY_S = 2.0  # a longer reply tells its speed no better
_ENOUGH_PROMPT = 512  # for the same, where no larger micro-batch is tried


def timed_turn(
    turn: Turn, pilot: Timing, largest_ubatch: int, fair_s: float, most_s: float
) -> Turn:
    """The least shortened turn that one start can run, at the speeds of the `pilot`.

    It takes `fair_s` if it can. To fill the largest micro-batch it may take up to `most_s`."""
    needed_prompt = min(largest_ubatch, turn.prompt) if largest_ubatch > _ENOUGH_PROMPT else 0
    for shorter in _ever_shorter(turn, pilot):
        seconds = pilot.seconds_of(shorter) + shorter.depth / pilot.prompt_tps
        is_last_to_fill = not shorter.depth and shorter.prompt // 2 < needed_prompt
        if seconds <= (most_s if is_last_to_fill else fair_s):
            break
    return shorter


def _ever_shorter(turn: Turn, pilot: Timing) -> Iterator[Turn]:
    """What changes the speeds least goes first: the reply, then the depth, then the prompt."""
    yield turn
    enough_reply = max(int(pilot.generation_tps * _ENOUGH_REPLY_S), _SHORTEST_REPLY)
    yield (turn := turn._replace(reply=min(turn.reply, enough_reply)))
    yield turn._replace(depth=turn.depth // 4)
    yield (turn := turn._replace(depth=0))
    while turn.prompt >= 2 * SHORTEST_PROMPT:
        reply = min(turn.reply, max(turn.reply // 2, _SHORTEST_REPLY))
        yield (turn := turn._replace(prompt=turn.prompt // 2, reply=reply))
