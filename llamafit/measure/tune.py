"""`llamafit tune`: times the best plans on the real server, and saves the results."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import filelock

from llamafit import storage
from llamafit.advice import Advice, Warn
from llamafit.errors import InputError
from llamafit.hardware.machine import Measurement
from llamafit.hardware.measurements import Profile, Winner, apply_measurements, store_measurements
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, build_launch, fetch, plan_inputs, untuned_plan
from llamafit.launch.tuned_flags import NO_MTP, Choices, may_tune, winner_key
from llamafit.measure import comparison, profile, steadiness
from llamafit.measure.alternatives import load_mode_flag
from llamafit.measure.fitting import estimate, learn
from llamafit.measure.session import TimingSession, Trial
from llamafit.measure.stopwatch import Timing
from llamafit.measure.trials import TrialRunner
from llamafit.memory.loading import is_mapped
from llamafit.planner.decisions import solve
from llamafit.planner.plan import Plan
from llamafit.turn import Turn
from llamafit.units import MIB

# A token that reads less finds much of it in the processors' caches, and is mostly overhead.
_LEAST_READ_BYTES = 512 * MIB
_SLOWEST_GBPS = 0.1  # slower than one PCIe 1.0 lane, and so than any RAM or link


class TunedRow(NamedTuple):
    name: str
    choices: Choices
    context: int
    slots: int
    measured: Timing | None  # None: it failed, or the time ran out first
    estimated: Timing | None  # for the same turn, before this run's calibration
    runs: int
    failure: str | None
    is_steady: bool = True


class Tuning(NamedTuple):
    turn: Turn
    timed_turn: Turn | None
    rows: list[TunedRow]  # stock llama-server, the planner's own plan, then the alternatives
    winner: TunedRow | None
    learnt: list[Measurement]  # the calibrated figures
    saved: bool
    interrupted: bool
    warnings: list[Advice]


class TuneObserver(Protocol):
    """Receives the progress of `tune`, to display it."""

    def waiting(self) -> None: ...

    def started(self, planned: PlannedLaunch) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Yields a function that takes the stage and the fraction of the time used."""


def run_tune(
    job: Job, limit_s: float, observer: TuneObserver
) -> tuple[PlannedLaunch, Tuning | None]:
    """Returns the fastest launch and the results. The results are None if no server was started."""
    files = fetch(job)
    if isinstance(files, PlannedLaunch):
        return files, None
    with _tune_lock(observer.waiting):
        base = untuned_plan(job, files, plan_inputs(job, files))
        planned = build_launch(job, files.paths, base)
        if not base.config.generates:
            raise InputError(
                "tune times a prompt and its reply, and this server would only embed or rerank. "
                "Tune with a model that generates: its measurements improve every plan."
            )
        if job.options.dry_run or base.is_refused:
            return planned, None
        busy_gpu = steadiness.doubt_about_gpus(base.inputs.machine)
        if busy := busy_gpu or steadiness.doubt_about_cpu():
            planned.warnings.append(busy)
        observer.started(planned)
        with observer.progress() as advance:
            session = TimingSession(job, base, limit_s, advance, busy_gpu)
            runner = TrialRunner(job, files, planned, session)
            interrupted = False
            try:
                runner.run()
            except KeyboardInterrupt:
                interrupted = True
        best, tuning = _collect_results(runner, interrupted)
        more = [warning for warning in best.warnings if warning not in planned.warnings]
        return best._replace(warnings=[*planned.warnings, *more]), tuning


@contextlib.contextmanager
def _tune_lock(waiting: Callable[[], None]) -> Iterator[None]:
    """Lets only one `tune` run at a time, since two would disturb each other's timings."""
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


def _collect_results(runner: TrialRunner, interrupted: bool) -> tuple[PlannedLaunch, Tuning]:
    """Picks the fastest trial, saves the results, and returns its launch with the report's data."""
    trials, session = runner.trials, runner.session
    steady = [trial for trial in trials if not trial.doubt]
    best = comparison.winner([trial.record for trial in (trials if trials[0].doubt else steady)])
    winner = next((trial for trial in trials if trial.record is best), None)
    figures, warnings = list[Measurement](), list[Advice]()
    saved, problems = False, list[Advice]()
    if winner and not trials[0].doubt:
        figures, warnings = _calibrated_figures(runner)
        saved, problems = _save(runner, winner, figures, interrupted)
    doubts = filter(None, (*(trial.doubt for trial in (*trials, runner.stock)), *session.doubts))
    warnings += {doubt.kind: doubt for doubt in doubts}.values()
    rows = {trial: _row(runner, trial) for trial in (runner.stock, *trials)}
    return (winner or trials[0]).launch, Tuning(
        turn=session.turn,
        timed_turn=session.timed_turn,
        rows=list(rows.values()),
        winner=rows[winner] if winner else None,
        learnt=figures,
        saved=saved,
        interrupted=interrupted,
        warnings=[*warnings, *problems],
    )


def _calibrated_figures(runner: TrialRunner) -> tuple[list[Measurement], list[Advice]]:
    """The machine's calibrated figures, or none and a warning if they are unusable."""
    inputs, config = runner.base.inputs, runner.base.config
    if config.paging or inputs.settings.drafts:
        return [], [Advice(Warn.PAGING_HIDES_SPEEDS if config.paging else Warn.DRAFT_HIDES_SPEEDS)]
    if config.layout.read_before[-1] + sum(config.layout.placed_read.values()) < _LEAST_READ_BYTES:
        return [], [Advice(Warn.MODEL_TOO_SMALL, least_bytes=_LEAST_READ_BYTES)]
    figures = learn(inputs.machine, runner.observations())
    if any(m.figure.endswith("_gbps") and m.value < _SLOWEST_GBPS for m in figures):
        return [], [Advice(Warn.IMPOSSIBLE_SPEEDS)]
    return figures, []


def _save(
    runner: TrialRunner, winner: Trial, figures: list[Measurement], interrupted: bool
) -> profile.SaveResult:
    base = runner.base
    choices = {**winner.choices, **_flags_to_avoid_slower_plans(runner, winner, figures)}
    ram_weight_bytes = winner.launch.plan.ram_weight_bytes
    entry = Winner(base.inputs.model.name, choices, ram_weight_bytes, time.time(), base.inputs.turn)

    def change(stored: Profile) -> None:
        store_measurements(stored, base.inputs.machine, figures)
        # A run that found nothing replaces an earlier result only if it timed everything well.
        if choices or not (interrupted or any(trial.doubt for trial in runner.trials)):
            stored.winners[winner_key(runner.job, base)] = entry

    return profile.update(change)


def _flags_to_avoid_slower_plans(
    runner: TrialRunner, winner: Trial, figures: list[Measurement]
) -> Choices:
    """Flags that stop the recalibrated planner from choosing a plan that was timed as slower."""
    inputs, fastest = runner.base.inputs, winner.launch.plan
    replanned = solve(replace(inputs, machine=apply_measurements(inputs.machine, figures)))
    slower = [
        trial.launch.plan
        for trial in runner.trials
        if trial.record.is_timed
        and not trial.doubt
        and comparison.gain(trial.record, winner.record) < 0
    ]
    choices: dict[str, str] = {}
    if replanned.config.ubatch in {plan.config.ubatch for plan in slower} - {fastest.config.ubatch}:
        choices["-ub"] = str(fastest.config.ubatch)
    if _is_pinned(replanned) in {_is_pinned(plan) for plan in slower} - {_is_pinned(fastest)}:
        choices |= load_mode_flag(runner.job, _is_pinned(fastest))
    has_lost_with_mtp = any(plan.config.uses_own_nextn for plan in slower)
    if replanned.chooses_mtp and has_lost_with_mtp and not fastest.config.speculation:
        choices |= NO_MTP
    return {flag: value for flag, value in choices.items() if may_tune(runner.job, flag)}


def _is_pinned(plan: Plan) -> bool:
    return not is_mapped(plan.config, plan.placement)


def _row(runner: TrialRunner, trial: Trial) -> TunedRow:
    plan, failure = trial.launch.plan, trial.record.failure
    estimated = None
    if trial is not runner.stock:
        turn = runner.session.timed_turn or runner.session.turn
        speed = estimate(plan, turn, plan.inputs.machine)
        estimated = Timing(turn, speed.prompt_tps, speed.generation_tps)
    return TunedRow(
        name=trial.name,
        choices=trial.choices,
        context=plan.context,
        slots=plan.candidate.slots,
        measured=None if failure else trial.median_timing,
        estimated=estimated,
        runs=len(trial.timings),
        failure=failure,
        is_steady=not trial.doubt,
    )
