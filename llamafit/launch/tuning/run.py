"""The whole of `tune`: which plans run in which order, and what is kept of them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from llamafit.core import store
from llamafit.core.errors import InputError
from llamafit.core.machine import Machine, Measurement
from llamafit.core.measurements import with_measurements
from llamafit.core.units import MIB
from llamafit.launch.download import fetch
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, plan_inputs, with_command
from llamafit.launch.preferences import Choices, is_open, plan_with, winner_key, words_of_choices
from llamafit.launch.probing import probed_plan
from llamafit.launch.tuning import candidates, race
from llamafit.launch.tuning.learning import Observation, estimate, learn
from llamafit.launch.tuning.result import Row, Tuning
from llamafit.launch.tuning.session import Contender, Session
from llamafit.launch.tuning.stopwatch import Timing
from llamafit.machine import profile
from llamafit.machine.measured import file_measurements
from llamafit.machine.profile import Profile, Winner
from llamafit.memory.loading import is_mapped
from llamafit.model.sources import ModelFiles
from llamafit.planner.plan import Plan

STOCK, PLAN = "stock llama-server", "llamafit's plan"

# A smaller model lives in the processors' caches, and its time is mostly the server's own.
_SMALLEST_TEACHER_BYTES = 256 * MIB
# The speed model takes these for granted, so plans that change them teach nothing of the machine.
_UNMODELLED = ("-t", "--spec-type", "-sm")
_HOPELESS = 2.0  # a rival whose turn should take this many times the plan's is not started


class TuneObserver(Protocol):
    """Whoever shows how it goes."""

    def waiting(self) -> None: ...

    def started(self, planned: PlannedLaunch) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Gives a function that takes the stage and the share of the time that has gone."""


def tune(job: Job, limit_s: float, observer: TuneObserver) -> tuple[PlannedLaunch, Tuning | None]:
    """The launch is the winner's. No tuning: nothing was started."""
    files = fetch(job)
    if isinstance(files, PlannedLaunch):
        return files, None
    with _alone(observer.waiting):
        base = probed_plan(job, files, plan_inputs(job, files))  # without an earlier winner
        planned = with_command(job, files.paths, base)
        if not base.config.generates:
            raise InputError(
                "tune times a prompt and its reply, and this server would only embed or rerank. "
                "Tune with a model that generates: what that teaches improves every plan."
            )
        if job.options.dry_run or not base.fits:
            return planned, None
        observer.started(planned)
        with observer.progress() as advance:
            contest = _Contest(job, files, planned, Session(job, base, limit_s, advance))
            interrupted = False
            try:
                contest.run()
            except KeyboardInterrupt:
                interrupted = True
        return contest.conclude(interrupted)


@contextlib.contextmanager
def _alone(waiting: Callable[[], None]) -> Iterator[None]:
    """Two at once would each measure the other."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # no folder, or no locks there
            if state := store.folder("state"):
                state.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = filelock.FileLock(state / "tune.lock")
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    waiting()
                    stack.enter_context(lock.acquire())
        yield


class _Contest:
    def __init__(self, job: Job, files: ModelFiles, own: PlannedLaunch, session: Session) -> None:
        self.job, self.files, self.base, self.session = job, files, own.plan, session
        self.stock = Contender(STOCK, own)
        self.contenders = [Contender(PLAN, own)]
        if command := candidates.stock_command(job, files, self.base):
            self.stock.launch = own._replace(command=command)
        else:
            self.stock.record.failure = "Not started: its f16 cache would not fit in memory."

    def run(self) -> None:
        job, files, session, own = self.job, self.files, self.session, self.contenders[0]
        rivals = [self._enter(*rival) for rival in candidates.rivals(job, files, self.base)]
        lessons = candidates.lessons(job, files, self.base)
        session.expect([c.launch.plan for c in (self.stock, *self.contenders)] + lessons)
        session.race(own)
        if not own.record.is_timed or not session.timed_turn:
            return  # with nothing to beat, no rival could be kept
        self._race_promising(rivals, most=1)
        self._race(self.stock)
        self._race_promising(rivals, most=len(rivals))
        for plan in lessons:
            session.study(with_command(job, files.paths, plan))
        self._race_promising(rivals, most=len(rivals), ratio=_HOPELESS)
        if combined := self._combined():
            self._race(combined)
        by_record = {contender.record: contender for contender in self.contenders}
        for record in race.rematches(list(by_record)):
            contender, starts = by_record[record], len(record.starts)
            if contender.start_s < session.left_s:
                session.race(contender)
            if len(record.starts) == starts and not record.failure:
                break  # the time is up

    def _race_promising(self, waiting: list[Contender], most: int, ratio: float = 1) -> None:
        """Takes from `waiting` those whose turn should last under `ratio` times the plan's.

        They are ranked afresh after each, by what has been learnt of the machine so far."""
        for _ in range(min(most, len(waiting))):
            machine = self.base.inputs.machine
            machine = with_measurements(machine, learn(machine, self._observations()))
            seconds = {
                contender: estimate(contender.launch.plan, self.session.turn, machine).turn_seconds
                for contender in (self.contenders[0], *waiting)
            }
            best = min(waiting, key=seconds.__getitem__)
            if seconds[best] >= seconds[self.contenders[0]] * ratio:
                return
            waiting.remove(best)
            self._race(best)

    def _observations(self) -> list[Observation]:
        """None where the speed model is too unsure of the plan to blame the machine."""
        if self.base.config.paging or self.base.config.speculation:
            return []
        found = list(self.session.observations)
        for contender in self.contenders:
            if (timing := contender.typical) and contender.choices.keys().isdisjoint(_UNMODELLED):
                found.append(Observation(contender.launch.plan, timing))
        return found

    def _enter(self, choices: Choices, plan: Plan) -> Contender:
        launch = with_command(self.job, self.files.paths, plan)
        name = " ".join(words_of_choices(choices))
        record = race.Record(changes=len(choices.keys() - {"-tb"}))
        self.contenders.append(Contender(name, launch, choices, record=record))
        return self.contenders[-1]

    def _race(self, contender: Contender) -> None:
        timed, ubatch = self.session.timed_turn, contender.launch.plan.config.ubatch
        # Where the turn was cut short, a larger micro-batch would stay half empty.
        is_cut = timed and timed.prompt < self.session.turn.prompt and timed.prompt < ubatch
        if not contender.record.failure and not (is_cut and ubatch > self.base.config.ubatch):
            self.session.race(contender)

    def _combined(self) -> Contender | None:
        """Every change that gained alone, and of each flag the best value."""
        own, *rivals = self.contenders
        gains = {r: race.gain(r.record, own.record) for r in rivals if r.record.is_timed}
        choices: dict[str, str] = {}
        for rival in sorted(gains, key=gains.__getitem__):
            if gains[rival] >= race.LEAST_GAIN:
                choices |= rival.choices
        if not choices or any(rival.choices == choices for rival in rivals):
            return None
        plan = plan_with(self.job, self.files, self.base, choices)
        return self._enter(choices, plan) if plan else None

    def conclude(self, interrupted: bool) -> tuple[PlannedLaunch, Tuning]:
        session, machine = self.session, self.base.inputs.machine
        best = race.winner([contender.record for contender in self.contenders])
        winner = next((c for c in self.contenders if c.record is best), None)
        learnt, warnings = self._learn()
        saved = False
        if winner:
            choices = self._choices_to_keep(winner, with_measurements(machine, learnt))
            key, name = winner_key(self.job, self.base), self.base.inputs.model.name
            spilled_bytes = winner.launch.plan.spilled_bytes

            def change(kept: Profile) -> None:
                file_measurements(kept, machine, learnt)
                # An unfinished run that found nothing does not overrule an earlier one.
                if choices or not interrupted:
                    kept.winners[key] = Winner(name, choices, spilled_bytes, time.time())

            saved, problems = profile.update(change)
            warnings += problems
        rows = {contender: self._row(contender) for contender in (self.stock, *self.contenders)}
        return (winner or self.contenders[0]).launch, Tuning(
            turn=session.turn,
            timed_turn=session.timed_turn,
            rows=list(rows.values()),
            winner=rows[winner] if winner else None,
            learnt=learnt,
            saved=saved,
            interrupted=interrupted,
            warnings=warnings,
        )

    def _learn(self) -> tuple[list[Measurement], list[str]]:
        machine, config = self.base.inputs.machine, self.base.config
        if config.paging or config.speculation:
            what = "reads experts from disk" if config.paging else "drafts tokens"
            return [], [f"A plan that {what} teaches nothing sure about the machine."]
        learnt = learn(machine, self._observations())
        if not learnt or config.model.size_bytes >= _SMALLEST_TEACHER_BYTES:
            return learnt, []
        rough = "So small a model gives only rough figures. Tune a larger one to replace them."
        return [m for m in learnt if not machine.measured(m.place, m.figure)], [rough]

    def _choices_to_keep(self, winner: Contender, learnt: Machine) -> dict[str, str]:
        """With the new figures the planner may prefer a plan that has just lost. That is barred."""
        choices, won = dict(winner.choices), winner.launch.plan
        afresh = probed_plan(self.job, self.files, plan_inputs(self.job, self.files, learnt))
        timed = [c.launch.plan for c in self.contenders if c.record.is_timed]
        ubatches = {plan.config.ubatch for plan in timed}
        if afresh.config.ubatch in ubatches - {won.config.ubatch}:
            choices["-ub"] = str(won.config.ubatch)
        if _is_copied(afresh) in {_is_copied(plan) for plan in timed} - {_is_copied(won)}:
            choices |= candidates.loading(self.job, pinned=_is_copied(won))
        return {flag: value for flag, value in choices.items() if is_open(self.job, flag)}

    def _row(self, contender: Contender) -> Row:
        plan, turn = contender.launch.plan, self.session.timed_turn or self.session.turn
        estimated = None
        if contender is not self.stock:
            speed = estimate(plan, turn, self.base.inputs.machine)
            estimated = Timing(turn, speed.prompt_tps, speed.generation_tps)
        failure = contender.record.failure
        measured = None if failure else contender.typical
        return Row(
            contender.name,
            contender.choices,
            plan.context,
            measured,
            estimated,
            len(contender.timings),
            failure,
        )


def _is_copied(plan: Plan) -> bool:
    return not is_mapped(plan.config, plan.placement)
