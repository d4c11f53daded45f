"""`llamafit tune`: times the best plans on the real server, and saves the results."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from llamafit import storage
from llamafit.advice import Advice, Warn
from llamafit.errors import InputError
from llamafit.hardware.machine import Measurement
from llamafit.hardware.measurements import Profile, Winner, apply_measurements, store_measurements
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, build_launch, fetch, plan_inputs
from llamafit.launch.probing import probed_plan
from llamafit.launch.tuned_flags import Choices, is_open, winner_key
from llamafit.measure import comparison, profile
from llamafit.measure.fitting import estimate, learn
from llamafit.measure.session import Contender, TimingSession
from llamafit.measure.stopwatch import Timing
from llamafit.measure.trials import Contest, loading
from llamafit.memory.loading import is_mapped
from llamafit.planner.decisions import solve
from llamafit.planner.plan import Plan
from llamafit.turn import Turn
from llamafit.units import MIB

_GLANCE_S = 0.3
_BUSY_PERCENT = 30

# A smaller model lives in the processors' caches, and its time is mostly the server's own.
_SMALLEST_TEACHER_BYTES = 256 * MIB
_SLOWEST_GBPS = 0.1  # below one lane of the first PCIe, and so below any RAM or link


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
    warnings: list[Advice]


class TuneObserver(Protocol):
    """Whoever shows how it goes."""

    def waiting(self) -> None: ...

    def started(self, planned: PlannedLaunch) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Gives a function that takes the stage and the share of the time that has gone."""


def run_tune(
    job: Job, limit_s: float, observer: TuneObserver
) -> tuple[PlannedLaunch, Tuning | None]:
    """The launch is the winner's. No tuning: nothing was started."""
    files = fetch(job)
    if isinstance(files, PlannedLaunch):
        return files, None
    with _alone(observer.waiting):
        base = probed_plan(job, files, plan_inputs(job, files))  # without an earlier winner
        planned = build_launch(job, files.paths, base)
        if not base.config.generates:
            raise InputError(
                "tune times a prompt and its reply, and this server would only embed or rerank. "
                "Tune with a model that generates: what that teaches improves every plan."
            )
        if job.options.dry_run or not base.fits:
            return planned, None
        planned.warnings.extend(_busy_machine())
        observer.started(planned)
        with observer.progress() as advance:
            contest = Contest(job, files, planned, TimingSession(job, base, limit_s, advance))
            interrupted = False
            try:
                contest.run()
            except KeyboardInterrupt:
                interrupted = True
        best, tuning = conclude(contest, interrupted)
        more = [warning for warning in best.warnings if warning not in planned.warnings]
        return best._replace(warnings=[*planned.warnings, *more]), tuning


def forget_measurements() -> Path | None:
    """Removes all that `tune` and `check` have measured. Returns its file, if there was one."""
    return profile.forget()


def _busy_machine() -> list[Advice]:
    percent = psutil.cpu_percent(_GLANCE_S)
    return [Advice(Warn.BUSY_MACHINE, percent=percent)] if percent >= _BUSY_PERCENT else []


@contextlib.contextmanager
def _alone(waiting: Callable[[], None]) -> Iterator[None]:
    """Two at once would each measure the other."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # no folder, or no locks there
            if state := storage.folder("state"):
                state.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = filelock.FileLock(state / "tune.lock")
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    waiting()
                    stack.enter_context(lock.acquire())
        yield


def conclude(contest: Contest, interrupted: bool) -> tuple[PlannedLaunch, Tuning]:
    """The launch is the winner's."""
    contenders, session = contest.contenders, contest.session
    best = comparison.winner([contender.record for contender in contenders])
    winner = next((contender for contender in contenders if contender.record is best), None)
    learnt, warnings = _learnt(contest)
    saved, problems = _keep(contest, winner, learnt, interrupted) if winner else (False, [])
    rows = {contender: _row(contest, contender) for contender in (contest.stock, *contenders)}
    return (winner or contenders[0]).launch, Tuning(
        turn=session.turn,
        timed_turn=session.timed_turn,
        rows=list(rows.values()),
        winner=rows[winner] if winner else None,
        learnt=learnt,
        saved=saved,
        interrupted=interrupted,
        warnings=[*warnings, *problems],
    )


def _learnt(contest: Contest) -> tuple[list[Measurement], list[Advice]]:
    machine, config = contest.base.inputs.machine, contest.base.config
    if config.paging or config.speculation:
        return [], [Advice(Warn.PAGING_HIDES_SPEEDS if config.paging else Warn.DRAFT_HIDES_SPEEDS)]
    learnt = learn(machine, contest.observations())
    if any(m.figure.endswith("_gbps") and m.value < _SLOWEST_GBPS for m in learnt):
        return [], [Advice(Warn.IMPOSSIBLE_SPEEDS)]
    if not learnt or config.model.size_bytes >= _SMALLEST_TEACHER_BYTES:
        return learnt, []
    return [m for m in learnt if not machine.measured(m.place, m.figure)], [
        Advice(Warn.ROUGH_SPEEDS)
    ]


def _keep(
    contest: Contest, winner: Contender, learnt: list[Measurement], interrupted: bool
) -> profile.SaveResult:
    base = contest.base
    choices = {**winner.choices, **_choices_against_losers(contest, winner, learnt)}
    ram_weight_bytes = winner.launch.plan.ram_weight_bytes
    kept = Winner(base.inputs.model.name, choices, ram_weight_bytes, time.time(), base.inputs.turn)

    def change(stored: Profile) -> None:
        store_measurements(stored, base.inputs.machine, learnt)
        # An unfinished run that found nothing does not overrule an earlier one.
        if choices or not interrupted:
            stored.winners[winner_key(contest.job, base)] = kept

    return profile.update(change)


def _choices_against_losers(
    contest: Contest, winner: Contender, learnt: list[Measurement]
) -> Choices:
    """With the new figures, the planner might prefer a plan that was just timed as slower."""
    inputs, won = contest.base.inputs, winner.launch.plan
    afresh = solve(replace(inputs, machine=apply_measurements(inputs.machine, learnt)))
    losers = [
        contender.launch.plan
        for contender in contest.contenders
        if contender.record.is_timed and comparison.gain(contender.record, winner.record) < 0
    ]
    choices: dict[str, str] = {}
    if afresh.config.ubatch in {plan.config.ubatch for plan in losers} - {won.config.ubatch}:
        choices["-ub"] = str(won.config.ubatch)
    if _is_pinned(afresh) in {_is_pinned(plan) for plan in losers} - {_is_pinned(won)}:
        choices |= loading(contest.job, _is_pinned(won))
    return {flag: value for flag, value in choices.items() if is_open(contest.job, flag)}


def _is_pinned(plan: Plan) -> bool:
    return not is_mapped(plan.config, plan.placement)


def _row(contest: Contest, contender: Contender) -> TunedRow:
    plan, failure = contender.launch.plan, contender.record.failure
    estimated = None
    if contender is not contest.stock:
        turn = contest.session.timed_turn or contest.session.turn
        speed = estimate(plan, turn, plan.inputs.machine)
        estimated = Timing(turn, speed.prompt_tps, speed.generation_tps)
    return TunedRow(
        name=contender.name,
        choices=contender.choices,
        context=plan.context,
        measured=None if failure else contender.typical,
        estimated=estimated,
        runs=len(contender.timings),
        failure=failure,
    )
