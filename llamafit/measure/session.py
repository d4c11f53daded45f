"""Starts one server after another and times them, until all is clear or the time is up."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median

from llamafit import storage
from llamafit.errors import LlamafitError
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.record import record_plan
from llamafit.launch.tuned_flags import Choices
from llamafit.measure.comparison import RaceRecord
from llamafit.measure.fitting import Observation
from llamafit.measure.server import ServerDiedError, start_private_server
from llamafit.measure.stopwatch import SHORTEST_PROMPT, Stopwatch, Timing, timed_turn
from llamafit.planner.plan import AT_START, Plan
from llamafit.speed.prices import OFFLOAD_TOKENS
from llamafit.turn import Turn

_MOST_RUNS = 3  # of the turn, in one start
_SPARE_STARTS = 3  # the time is shared out as if so many rematches were to come
_RUN_SHARE = 0.5  # of a start's time, for its first run; the rest loads, warms up and repeats
_LONGEST_RUN_SHARE = 0.12  # of all the time
_LONGEST_START_SHARE = 0.25  # of all the time: one slow plan must not use it up
_SPARE_TOKENS = 8  # a full slot ends the reply, or shifts the context
_PILOT_REPLY = 8
_LESSON = Turn(prompt=512, reply=24, depth=0)
_ON_THE_CPU = Turn(prompt=OFFLOAD_TOKENS - 2, reply=0, depth=0)  # too short for a GPU to take over


@dataclass(eq=False)
class Contender:
    name: str
    launch: PlannedLaunch
    choices: Choices = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    record: RaceRecord = field(default_factory=lambda: RaceRecord(changes=0))
    start_s: float = 0  # how long its last start took, from loading to its end

    @property
    def typical(self) -> Timing | None:
        return typical(self.timings) if self.timings else None


def typical(timings: list[Timing]) -> Timing:
    """The median, which one disturbed run does not move."""
    return timings[0]._replace(
        prompt_tps=median(timing.prompt_tps for timing in timings),
        generation_tps=median(timing.generation_tps for timing in timings),
    )


class TimingSession:
    """Whatever is finished stays in the contenders and in `observations`, even after Ctrl-C."""

    def __init__(
        self, job: Job, base: Plan, limit_s: float, advance: Callable[[str, float], None]
    ) -> None:
        self.job, self.limit_s, self._advance = job, limit_s, advance
        self.deadline = time.monotonic() + limit_s
        room = min(base.config.cache.slot_tokens, base.inputs.model.trained_context)
        self.turn = base.turn._replace(users=1).within(room - _SPARE_TOKENS)
        self.timed_turn: Turn | None = None  # settled by the first server that answers
        self.observations: list[Observation] = []  # beside the contenders' own turns
        self._fair_s, self._largest_ubatch = limit_s, 0

    def expect(self, starts: int, largest_ubatch: int) -> None:
        """Shares the time out among so many starts."""
        self._fair_s = self.limit_s / (starts + _SPARE_STARTS)
        self._largest_ubatch = largest_ubatch

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def race(self, contender: Contender) -> None:
        """One start, which adds to the contender's record unless the time runs out."""
        began, starts = time.monotonic(), contender.record.starts
        try:
            with self._running(contender.name, contender.launch, seed=len(starts)) as stopwatch:
                self._run_turns(contender, stopwatch, until=began + self._fair_s)
        except ServerDiedError as death:
            contender.record.failure = str(death)
        except TimeoutError:
            if not starts and self.left_s > 0:
                seconds = time.monotonic() - began
                contender.record.failure = f"It had not finished a turn after {seconds:.0f} s."
        contender.start_s = time.monotonic() - began

    def _run_turns(self, contender: Contender, stopwatch: Stopwatch, until: float) -> None:
        plan = contender.launch.plan
        if self.timed_turn:
            stopwatch.time(self._warm_up())
        else:
            self.timed_turn = self._pace(plan, stopwatch)
        seconds: list[float] = []
        for _ in range(_MOST_RUNS):
            timing = stopwatch.time(self.timed_turn)
            if not seconds:
                contender.record.starts.append(seconds)
            seconds.append(timing.seconds_of(self.turn))
            contender.timings.append(timing)
            if time.monotonic() + timing.seconds_of(timing.turn) > until:
                break

    def _warm_up(self) -> Turn:
        """The first request loads kernels, and brings the mapped weights in from disk."""
        return Turn(min(self.turn.prompt, SHORTEST_PROMPT), min(self.turn.reply, 4), 0)

    def _pace(self, plan: Plan, stopwatch: Stopwatch) -> Turn:
        """Ever longer prompts, up to one micro-batch, tell how much there is time for."""
        run_s, turn = self._fair_s * _RUN_SHARE, self._warm_up()
        longest = min(self.turn.prompt, plan.config.ubatch)
        stopwatch.time(turn)
        pilot = stopwatch.time(turn._replace(reply=min(self.turn.reply, _PILOT_REPLY)))
        reply_tps = pilot.generation_tps
        while pilot.turn.prompt < longest and pilot.turn.prompt / pilot.prompt_tps < run_s / 4:
            pilot = stopwatch.time(Turn(min(4 * pilot.turn.prompt, longest), 0, 0))
        most_s = max(self.limit_s * _LONGEST_RUN_SHARE, run_s)
        pilot = pilot._replace(generation_tps=reply_tps)
        return timed_turn(self.turn, pilot, self._largest_ubatch, run_s, most_s)

    def study(self, launch: PlannedLaunch) -> None:
        """One start of a plan that only teaches. If it fails, less is learnt."""
        plan, timed = launch.plan, self.timed_turn or self.turn
        turns = [
            _LESSON._replace(prompt=min(_LESSON.prompt, timed.prompt)).within(self.turn.tokens)
        ]
        if plan.ram_weight_bytes:
            turns.append(_ON_THE_CPU)
        with (
            contextlib.suppress(ServerDiedError, TimeoutError),
            self._running("the machine", launch, seed=0) as stopwatch,
        ):
            until = time.monotonic() + self._fair_s / 2
            stopwatch.time(self._warm_up())
            for turn in turns:
                timings = [stopwatch.time(turn)]
                while len(timings) < _MOST_RUNS and time.monotonic() < until:
                    timings.append(stopwatch.time(turn))
                self.observations.append(Observation(plan, typical(timings)))

    @contextlib.contextmanager
    def _running(self, name: str, launch: PlannedLaunch, seed: int) -> Iterator[Stopwatch]:
        if self.left_s <= 0:
            raise TimeoutError
        self._advance(f"Timing {name}", 1 - self.left_s / self.limit_s)
        job = self.job
        with contextlib.ExitStack() as stack:
            with storage.launch_lock():
                _require_room(job, launch.plan)
                server = stack.enter_context(
                    start_private_server(launch.command, job.build, job.environment)
                )
                record_plan(launch.plan, launch.command, server.server.pid)
            server.wait_until_ready(self.deadline)
            deadline = self.deadline
            if self.timed_turn:  # the first plan may take it all: without it nothing is compared
                deadline = min(deadline, time.monotonic() + self.limit_s * _LONGEST_START_SHARE)
            yield Stopwatch(server, seed, deadline)


def _require_room(job: Job, plan: Plan) -> None:
    """The plan is minutes old by now, and another program may have taken its memory."""
    try:
        machine = job.machine()
    except LlamafitError as error:
        raise ServerDiedError(f"Not started: {error}", out_of_memory=False) from None
    free = {device.name: device.free_bytes for device in machine.all_devices}
    has_room = all(pool.planned_bytes <= free.get(pool.name, 0) for pool in plan.device_pools)
    ram_bytes = machine.ram_bytes + sum(pool.carved_bytes for pool in plan.device_pools)
    # Experts that may page take whatever RAM there is.
    if not has_room or (plan.host.bytes_of(*AT_START) > ram_bytes and not plan.config.paging):
        why = "Not started: another program has taken the memory that it needs."
        raise ServerDiedError(why, out_of_memory=True)
