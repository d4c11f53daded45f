"""What a run of `tune` found."""

from typing import NamedTuple

from llamafit.core.machine import Measurement
from llamafit.core.turn import Turn
from llamafit.launch.preferences import Choices
from llamafit.launch.tuning.stopwatch import Timing


class TunedRow(NamedTuple):
    name: str
    choices: Choices
    context: int
    measured: Timing | None  # None: it failed, or the time ran out first
    estimated: Timing | None  # for the same turn, before this run taught anything
    runs: int
    failure: str | None


class Tuning(NamedTuple):
    turn: Turn
    timed_turn: Turn | None
    rows: list[TunedRow]  # stock llama-server, then the planner's own plan, then its rivals
    winner: TunedRow | None
    learnt: list[Measurement]
    saved: bool
    interrupted: bool
    warnings: list[str]
