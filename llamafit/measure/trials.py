"""Which plans `tune` times, and in which order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from llamafit.advice import Offer
from llamafit.hardware.machine import Machine
from llamafit.hardware.measurements import apply_measurements
from llamafit.launch.flags import spelled_decisions
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, build_launch
from llamafit.launch.tuned_flags import Choices, is_open, plan_with, words_of_choices
from llamafit.llamacpp.command import Command, argument_for, build_command
from llamafit.llamacpp.settings import Changes, Settings
from llamafit.measure import comparison
from llamafit.measure.fitting import Observation, estimate, learn
from llamafit.measure.session import Contender, TimingSession
from llamafit.model.sources import ModelFiles
from llamafit.planner import choices as allowed
from llamafit.planner.evaluate import may_pin
from llamafit.planner.offers import offers
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.units import GIB, MIB

_UBATCHES = (256, 512, 1024, 2048, 4096)
_MOST_UBATCHES = 3
_OFFERED = {Offer.MTP: {"--spec-type": "draft-mtp"}, Offer.TENSOR_SPLIT: {"-sm": "tensor"}}
_MOST_SPILL_BYTES = 4 * GIB  # more only makes a lesson take longer
_STOCK_FIT_TARGET_MIB = 1024  # the server's default

# The speed model takes these for granted, so plans that change them teach nothing of the machine.
_UNMODELLED = ("-t", "--spec-type", "-sm")
_HOPELESS = 2.0  # a rival whose turn should take this many times the plan's is not started


class Rival(NamedTuple):
    choices: Choices
    plan: Plan  # not probed yet: there may be no time to start it


class Lesson(NamedTuple):
    """A plan that nobody would serve, but whose times tell the parts of the machine apart."""

    choices: Choices
    machine: Machine  # the real one, with less of it to use


def find_rivals(job: Job, files: ModelFiles, base: Plan) -> list[Rival]:
    """Each changes one thing that the user left open, and fits."""
    found = []
    job = replace(job, options=replace(job.options, no_probe=True))
    for choices in (*_ubatches(base), *_others(job, base)):
        is_allowed = all(is_open(job, flag) for flag in choices)
        if is_allowed and (plan := plan_with(job, files, base, choices)):
            found.append(Rival(choices, plan))
    return found


def _ubatches(base: Plan) -> Iterator[Choices]:
    """The nearest on either side. On the CPU alone their speed is the same."""
    if not base.placement.devices or allowed.needs_whole_input(base.inputs):
        return
    usual, own = allowed.usual_ubatch(base.inputs), base.config.ubatch
    # A smaller one than usual can only gain by making room for weights.
    least = usual if not base.ram_weight_bytes or own > usual else 0
    sizes = [size for size in _UBATCHES if least <= size < 2 * base.turn.prompt and size != own]
    sizes.sort(key=lambda size: (max(size / own, own / size), -size))
    for size in sizes[:_MOST_UBATCHES]:
        yield {"-ub": str(size)}


def _others(job: Job, base: Plan) -> Iterator[Choices]:
    if base.candidate.pinned_weights or (
        not base.config.paging and may_pin(base.inputs, base.config, base.placement)
    ):
        yield loading(job, pinned=not base.candidate.pinned_weights)
    if base.turn.users == 1:  # only one conversation is timed, and these gain less with several
        yield from (_OFFERED[Offer(offer.kind)] for offer in offers(base) if offer.kind in _OFFERED)
    if base.ram_weight_bytes and (cores := base.inputs.machine.cores):
        # A few cores can fill the RAM's bandwidth, and more then wait for each other.
        for threads in dict.fromkeys((cores // 2, cores - 1)):
            if threads:
                yield {"-t": str(threads), "-tb": str(cores)}


def loading(job: Job, pinned: bool) -> Choices:
    if job.build.has("--load-mode"):
        return {"--load-mode": "none" if pinned else "mmap"}
    return {"--no-mmap" if pinned else "--mmap": ""}


def find_lessons(job: Job, base: Plan) -> list[Lesson]:
    machine, usual = base.inputs.machine, allowed.usual_ubatch(base.inputs)
    if not base.placement.devices or machine.has_unified_memory or base.config.paging:
        return []
    ubatch = {"-ub": str(usual)} if is_open(job, "-ub") else {}
    wanted = []
    for pinned in (False, True) if machine.can_pin_ram else (False,):
        mode = {flag: value for flag, value in loading(job, pinned).items() if is_open(job, flag)}
        # With weights in RAM already, a rival shows the other way of loading them.
        if not pinned or (mode and not base.ram_weight_bytes):
            wanted.append(Lesson({**ubatch, **mode}, _with_less_room(base)))
    kinds = {device.description: device for device in reversed(base.placement.devices)}
    if len(kinds) > 1 and not _user_chose_devices(job):
        for device in kinds.values():
            others = tuple(other for other in machine.all_devices if other.name != device.name)
            wanted.append(Lesson(ubatch, replace(machine, devices=(device,), others=others)))
    return wanted


def _user_chose_devices(job: Job) -> bool:
    settings = job.settings
    return bool(
        settings.devices
        or settings.tensor_split
        or settings.override_tensor
        or settings.split_mode != "layer"
    )


def _with_less_room(base: Plan) -> Machine:
    """A machine on which a third of the GPUs' weights would move to RAM."""
    machine, pools = base.inputs.machine, {pool.name: pool for pool in base.device_pools}
    devices = []
    for device in machine.devices:
        pool = pools[device.name]
        less_bytes = min(pool.bytes_of("weights") // 3, _MOST_SPILL_BYTES // len(machine.devices))
        free_bytes = pool.planned_bytes + pool.margin_bytes - less_bytes
        devices.append(replace(device, free_bytes=free_bytes))
    return replace(machine, devices=tuple(devices))


def stock_command(job: Job, files: ModelFiles, base: Plan) -> Command | None:
    """The user's line as the server alone would run it, with the plan's context and limits.

    None: it would not fit. The server takes RAM for endless, and would not notice."""
    settings = base.inputs.settings
    as_stock: Changes = {
        Settings.ctx_size: base.context,
        Settings.cache_type_k: settings.cache_type_k or "f16",
        Settings.cache_type_v: settings.cache_type_v or "f16",
    }
    if base.candidate.type_k != as_stock[Settings.cache_type_k]:
        plan = best_plan(base.inputs.change_settings(as_stock))
        if not plan:
            return None
    added = [a for decision, a in spelled_decisions(base) if decision.setting is Settings.ctx_size]
    # It would take all of a card, whatever --vram says and other servers were promised.
    withheld_mib = [
        max((device.detected_bytes or 0) - device.free_bytes, device.reserved_bytes) // MIB
        for device in base.inputs.machine.devices
    ]
    if any(withheld_mib) and job.build.has("--fit-target"):
        targets = ",".join(str(mib + _STOCK_FIT_TARGET_MIB) for mib in withheld_mib)
        added.append(argument_for("--fit-target", targets))
    return build_command(job.server().program, job.build, job.arguments, added, files.paths)


class Contest:
    """`contenders` has the planner's own plan first. Stock llama-server is only compared."""

    def __init__(
        self, job: Job, files: ModelFiles, own: PlannedLaunch, session: TimingSession
    ) -> None:
        self.job, self.files, self.base, self.session = job, files, own.plan, session
        self.stock = Contender("stock llama-server", own)
        self.contenders = [Contender("llamafit's plan", own)]
        if command := stock_command(job, files, self.base):
            self.stock.launch = own._replace(command=command)
        else:
            self.stock.record.failure = "Not started: its f16 cache would not fit in memory."

    def run(self) -> None:
        job, files, session, own = self.job, self.files, self.session, self.contenders[0]
        rivals = [self._enter(*rival) for rival in find_rivals(job, files, self.base)]
        lessons = find_lessons(job, self.base)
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
        for record in comparison.rematches(list(by_record)):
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
            machine = apply_measurements(machine, learn(machine, self.observations()))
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
        launch = build_launch(self.job, self.files.paths, plan)
        name = " ".join(words_of_choices(choices))
        record = comparison.RaceRecord(changes=len(choices.keys() - {"-tb"}))
        self.contenders.append(Contender(name, launch, choices, record=record))
        return self.contenders[-1]

    def _race_rival(self, rival: Contender) -> None:
        timed, ubatch = self.session.timed_turn, rival.launch.plan.config.ubatch
        # Where the turn was cut short, a larger micro-batch would stay half empty.
        is_cut = timed and timed.prompt < self.session.turn.prompt and timed.prompt < ubatch
        if is_cut and ubatch > self.base.config.ubatch:
            return
        if plan := plan_with(self.job, self.files, self.base, rival.choices):
            rival.launch = build_launch(self.job, self.files.paths, plan)
            self.session.race(rival)
        else:
            rival.record.failure = "Not started: the server's probe refused it, or found no room."

    def _study(self, lesson: Lesson) -> None:
        if self.session.left_s <= 0:
            return
        plan = plan_with(self.job, self.files, self.base, *lesson)
        if plan and plan.placement.devices:
            self.session.study(build_launch(self.job, self.files.paths, plan))

    def _combined(self) -> Contender | None:
        """Every change that gained alone, and of each flag the best value."""
        own, *rivals = self.contenders
        gains = {r: comparison.gain(r.record, own.record) for r in rivals if r.record.is_timed}
        choices: dict[str, str] = {}
        for rival in sorted(gains, key=gains.__getitem__):
            if gains[rival] >= comparison.LEAST_GAIN:
                choices |= rival.choices
        if not choices or any(rival.choices == choices for rival in rivals):
            return None
        plan = plan_with(self.job, self.files, self.base, choices)
        return self._enter(choices, plan) if plan else None
