"""Which plans are timed, and in which order."""

from llamafit.core.measurements import with_measurements
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, with_command
from llamafit.launch.preferences import Choices, plan_with, words_of_choices
from llamafit.launch.tuning import candidates, race
from llamafit.launch.tuning.learning import Observation, estimate, learn
from llamafit.launch.tuning.session import Contender, TimingSession
from llamafit.model.sources import ModelFiles
from llamafit.planner.plan import Plan

# The speed model takes these for granted, so plans that change them teach nothing of the machine.
_UNMODELLED = ("-t", "--spec-type", "-sm")
_HOPELESS = 2.0  # a rival whose turn should take this many times the plan's is not started


class Contest:
    """`contenders` has the planner's own plan first. Stock llama-server is only compared."""

    def __init__(
        self, job: Job, files: ModelFiles, own: PlannedLaunch, session: TimingSession
    ) -> None:
        self.job, self.files, self.base, self.session = job, files, own.plan, session
        self.stock = Contender("stock llama-server", own)
        self.contenders = [Contender("llamafit's plan", own)]
        if command := candidates.stock_command(job, files, self.base):
            self.stock.launch = own._replace(command=command)
        else:
            self.stock.record.failure = "Not started: its f16 cache would not fit in memory."

    def run(self) -> None:
        job, files, session, own = self.job, self.files, self.session, self.contenders[0]
        rivals = [self._enter(*rival) for rival in candidates.rivals(job, files, self.base)]
        lessons = candidates.lessons(job, self.base)
        largest_ubatch = max(contender.launch.plan.config.ubatch for contender in self.contenders)
        session.expect(len([self.stock, *self.contenders, *lessons]), largest_ubatch)
        session.race(own)
        if not own.record.is_timed or not session.timed_turn:
            return  # with nothing to beat, no rival could be kept
        # Should the time run out, what is worth most has been done.
        self._race_promising(rivals, most=1)
        if not self.stock.record.failure:
            session.race(self.stock)
        self._race_promising(rivals, most=len(rivals))
        for lesson in lessons:
            self._study(lesson)
        self._race_promising(rivals, most=len(rivals), ratio=_HOPELESS)
        if session.left_s > 0 and (combined := self._combined()):
            session.race(combined)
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
            if self.session.left_s <= 0:
                return
            machine = self.base.inputs.machine
            machine = with_measurements(machine, learn(machine, self.observations()))
            seconds = {
                contender: estimate(contender.launch.plan, self.session.turn, machine).turn_seconds
                for contender in (self.contenders[0], *waiting)
            }
            best = min(waiting, key=seconds.__getitem__)
            if seconds[best] >= seconds[self.contenders[0]] * ratio:
                return
            waiting.remove(best)
            self._race_rival(best)

    def observations(self) -> list[Observation]:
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
        record = race.RaceRecord(changes=len(choices.keys() - {"-tb"}))
        self.contenders.append(Contender(name, launch, choices, record=record))
        return self.contenders[-1]

    def _race_rival(self, rival: Contender) -> None:
        timed, ubatch = self.session.timed_turn, rival.launch.plan.config.ubatch
        # Where the turn was cut short, a larger micro-batch would stay half empty.
        is_cut = timed and timed.prompt < self.session.turn.prompt and timed.prompt < ubatch
        if is_cut and ubatch > self.base.config.ubatch:
            return
        if plan := plan_with(self.job, self.files, self.base, rival.choices):
            rival.launch = with_command(self.job, self.files.paths, plan)
            self.session.race(rival)
        else:
            rival.record.failure = "Not started: the server's probe refused it, or found no room."

    def _study(self, lesson: candidates.Lesson) -> None:
        if self.session.left_s <= 0:
            return
        plan = plan_with(self.job, self.files, self.base, *lesson)
        if plan and plan.placement.devices:
            self.session.study(with_command(self.job, self.files.paths, plan))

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
