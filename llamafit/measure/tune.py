"""`llamafit tune`: times the best plans on the real server, and saves the results."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import filelock

from llamafit import storage
from llamafit.errors import InputError
from llamafit.hardware.machine import Measurement
from llamafit.hardware.measurements import Profile, Winner, apply_measurements, store_measurements
from llamafit.launch import profile
from llamafit.launch.extra_room import leave_extra_room
from llamafit.launch.job import Job
from llamafit.launch.steps import ModelLaunch, build_launch, choose_plan, fetch_files, read_inputs
from llamafit.launch.tuned_flags import NO_MTP, Choices, may_tune, winner_key
from llamafit.measure import comparison, steadiness
from llamafit.measure.changes import load_mode_flag
from llamafit.measure.fitting import estimate, learn
from llamafit.measure.session import TimingSession, Trial
from llamafit.measure.trials import TrialRunner
from llamafit.memory.loading import is_mapped
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change, what_if
from llamafit.turn import Turn
from llamafit.units import MIB, format_size

# A token that reads less finds much of it in the processors' caches, and is mostly overhead.
_LEAST_READ_BYTES = 512 * MIB
_SLOWEST_GBPS = 0.1  # slower than one PCIe 1.0 lane, and so than any RAM or link


class TurnSpeeds(NamedTuple):
    """The speeds in the turn that was timed, and the seconds of the whole turn."""

    prompt_tps: float
    generation_tps: float
    turn_seconds: float


class TunedRow(NamedTuple):
    name: str
    choices: Choices
    context: int
    slots: int
    measured: TurnSpeeds | None  # None: it failed, or the time ran out first
    estimated: TurnSpeeds | None  # before this run's calibration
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
    warnings: list[str]


class TuneObserver(Protocol):
    """Receives the progress of `tune`, to display it."""

    def waiting(self) -> None: ...

    def started(self, launch: ModelLaunch) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Yields a function that takes the stage and the fraction of the time used."""


def run_tune(job: Job, limit_s: float, observer: TuneObserver) -> tuple[ModelLaunch, Tuning | None]:
    """Returns the fastest launch and the results. The results are None if no server was started."""
    job, files = fetch_files(job)
    with _tune_lock(observer.waiting):
        inputs = leave_extra_room(job, read_inputs(job, files))
        base = choose_plan(job, inputs, use_tuned_flags=False)
        launch = build_launch(job, files.paths, base, inputs)
        if not base.config.generates:
            raise InputError(
                "tune times a prompt and its reply, and this server would only embed or rerank. "
                "Tune with a model that generates: its measurements improve every plan."
            )
        if job.options.dry_run or base.is_refused:
            return launch, None
        busy_gpu = steadiness.doubt_about_gpus(base.inputs.machine)
        if busy := busy_gpu or steadiness.doubt_about_cpu():
            launch = launch.add_warnings(busy)
        observer.started(launch)
        with observer.progress() as advance:
            session = TimingSession(job, base, limit_s, advance, busy_gpu)
            runner = TrialRunner(job, files, launch, session)
            interrupted = False
            try:
                runner.run()
            except KeyboardInterrupt:
                interrupted = True
        best, tuning = _collect_results(runner, interrupted)
        more = [warning for warning in best.warnings if warning not in launch.warnings]
        return replace(best, warnings=[*launch.warnings, *more]), tuning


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


def _collect_results(runner: TrialRunner, interrupted: bool) -> tuple[ModelLaunch, Tuning]:
    """Picks the fastest trial, saves the results, and returns its launch with the report's data."""
    trials, session = runner.trials, runner.session
    steady = [trial for trial in trials if not trial.doubt]
    best = comparison.winner([trial.record for trial in (trials if trials[0].doubt else steady)])
    winner = next((trial for trial in trials if trial.record is best), None)
    figures, warnings = list[Measurement](), list[str]()
    saved, problems = False, list[str]()
    if winner and not trials[0].doubt:
        figures, warnings = _calibrated_figures(runner)
        saved, problems = _save(runner, winner, figures, interrupted)
    doubts = filter(None, (*(trial.doubt for trial in (*trials, runner.stock)), *session.doubts))
    warnings += steadiness.distinct_doubts(doubts)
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


def _calibrated_figures(runner: TrialRunner) -> tuple[list[Measurement], list[str]]:
    """The machine's calibrated figures, or none and a warning if they are unusable."""
    inputs, config = runner.base.inputs, runner.base.config
    if config.paging or inputs.settings.drafts:
        cause = "reads experts from disk" if config.paging else "drafts"
        return [], [f"The machine's speeds cannot be measured with a plan that {cause}."]
    if config.layout.read_before[-1] + sum(config.layout.placed_read.values()) < _LEAST_READ_BYTES:
        return [], [
            "So small a model says little about the machine's speeds, so those are not saved. "
            f"Tune a model with {format_size(_LEAST_READ_BYTES)} or more of active weights."
        ]
    figures = learn(inputs.machine, runner.observations())
    if any(m.figure.endswith("_gbps") and m.value < _SLOWEST_GBPS for m in figures):
        return [], [
            "No hardware is as slow as these times, so its speeds are not saved. "
            "Tune again when the machine is idle."
        ]
    return figures, []


def _save(
    runner: TrialRunner, winner: Trial, figures: list[Measurement], interrupted: bool
) -> profile.SaveResult:
    base = runner.base
    choices = {**winner.choices, **_flags_to_avoid_slower_plans(runner, winner, figures)}
    ram_weight_bytes = winner.launch.plan.ram_weight_bytes
    entry = Winner(base.inputs.model.name, choices, ram_weight_bytes, time.time(), base.inputs.turn)
    has_compared = any(trial.record.is_timed for trial in runner.trials[1:])
    is_in_doubt = any(trial.doubt for trial in runner.trials)

    def change(stored: Profile) -> None:
        store_measurements(stored, base.inputs.machine, figures)
        # A run that found nothing replaces an earlier result only if it timed the others well.
        if choices or (has_compared and not interrupted and not is_in_doubt):
            stored.winners[winner_key(runner.job, base)] = entry

    return profile.update(change)


def _flags_to_avoid_slower_plans(
    runner: TrialRunner, winner: Trial, figures: list[Measurement]
) -> Choices:
    """Flags that stop the recalibrated planner from choosing a plan that was timed as slower."""
    inputs, fastest = runner.base.inputs, winner.launch.plan
    outcome = what_if(runner.base, Change(machine=apply_measurements(inputs.machine, figures)))
    if not outcome:
        return {}
    replanned = outcome.after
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
    session, measured, estimated = runner.session, None, None
    if (timing := trial.median_timing) and not failure:
        seconds = timing.seconds_of(session.scaled_turn)
        measured = TurnSpeeds(timing.prompt_tps, timing.generation_tps, seconds)
    if trial is not runner.stock:
        timed = estimate(plan, session.timed_turn or session.turn, plan.inputs.machine)
        whole = estimate(plan, session.turn, plan.inputs.machine)
        estimated = TurnSpeeds(timed.prompt_tps, timed.generation_tps, whole.turn_seconds)
    return TunedRow(
        name=trial.name,
        choices=trial.choices,
        context=plan.context,
        slots=plan.candidate.slots,
        measured=measured,
        estimated=estimated,
        runs=len(trial.timings),
        failure=failure,
        is_steady=not trial.doubt,
    )
