"""Runs the plans that `tune` times, in order.

The most useful results come first, because the time may run out at any step.

1. Time the planner's own plan, as the baseline. Stop if that fails.
2. Time MTP, on or off, and the most promising other alternative. An alternative makes one change.
3. Time stock llama-server, for comparison only.
4. Time the other alternatives that are estimated to be faster than the baseline.
5. Do the calibration runs, which measure RAM, the CPU and each kind of GPU separately.
6. Time the remaining alternatives, except those estimated to be far slower.
7. Time again what was not steady (`steadiness.py`).
8. Time the combination of all changes that were faster.
9. Repeat starts until each gain is either significant or noise (`comparison.py`).
"""

import logging
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from llamafit.hardware.machine import Machine
from llamafit.hardware.measurements import apply_measurements
from llamafit.launch.flags import spelled_decisions
from llamafit.launch.job import Job
from llamafit.launch.steps import ModelLaunch, build_launch
from llamafit.launch.tuned_flags import (
    DRAFT_FLAGS,
    NO_MTP,
    Choices,
    may_tune,
    replan_with_flags,
    words_of_choices,
)
from llamafit.llamacpp.command import Command, argument_for, build_command
from llamafit.llamacpp.settings import Changes, Settings
from llamafit.measure import comparison
from llamafit.measure.changes import NO_ROOM, changes_to_time, load_mode_flag, switches_mtp
from llamafit.measure.fitting import Observation, estimate, learn
from llamafit.measure.session import TimingSession, Trial
from llamafit.model.sources import ModelFiles
from llamafit.planner import choices as allowed
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change, what_if
from llamafit.units import GIB, MIB

log = logging.getLogger(__name__)

_MAX_MOVED_BYTES = 4 * GIB  # moving more to RAM only makes a calibration run slower
_STOCK_FIT_TARGET_MIB = 1024  # the server's default

# The speed model only assumes the effect of these flags, so their trials cannot calibrate it.
_UNMODELLED = ("-t", "-sm", "--moe-cache-mib")
_PART_OF_A_CHANGE = {"-tb", *DRAFT_FLAGS[1:], "--cpu-moe", "--moe-cache-cpu-share"}
_MAX_SLOWDOWN = 2.0  # skip an alternative estimated to take this many times as long


class CalibrationRun(NamedTuple):
    """A plan that is not for serving, but whose times separate the speeds of RAM, CPU and GPUs."""

    choices: Choices
    machine: Machine  # the real machine, with less VRAM or fewer GPUs


class TrialRunner:
    """Runs the steps above. `trials` starts with the planner's own plan. `stock` cannot win."""

    def __init__(
        self, job: Job, files: ModelFiles, own: ModelLaunch, session: TimingSession
    ) -> None:
        self.job, self.files, self.base, self.session = job, files, own.plan, session
        self.stock = Trial("stock llama-server", own)
        self.trials = [Trial("llamafit's plan", own)]
        if command := _stock_command(job, files, self.base):
            self.stock.launch = replace(own, command=command)
        else:
            self.stock.record.failure = "Not started: its f16 cache would not fit in memory."

    def run(self) -> None:
        job, session, own = self.job, self.session, self.trials[0]
        for choices, plan, failure in changes_to_time(job, self.base):
            self._add_trial(choices, plan or self.base).record.failure = failure or None
        alternatives = [trial for trial in self.trials[1:] if not trial.record.failure]
        calibrations = _find_calibration_runs(job, self.base)
        largest_ubatch = max(trial.launch.plan.config.ubatch for trial in self.trials)
        session.divide_time(len([self.stock, own, *alternatives, *calibrations]), largest_ubatch)
        log.debug(
            "tune: %d alternatives, %d calibration runs", len(alternatives), len(calibrations)
        )
        session.time_trial(own)  # step 1
        if not own.record.is_timed or not session.timed_turn:
            log.debug("tune: the planner's own plan was not timed, so there is no baseline")
            return
        if mtp := next((trial for trial in alternatives if switches_mtp(trial.choices)), None):
            alternatives.remove(mtp)
            self._time_alternative(mtp)  # step 2. The estimate knows least about this one
        self._time_promising(alternatives, limit=1)
        if not self.stock.record.failure:  # step 3
            session.time_trial(self.stock)
        self._time_promising(alternatives, limit=len(alternatives))  # step 4
        for calibration in calibrations:  # step 5
            self._calibrate(calibration)
        self._time_promising(alternatives, limit=len(alternatives), ratio=_MAX_SLOWDOWN)  # step 6
        for trial in (*self.trials, self.stock):  # step 7
            self._time_again_if_unsteady(trial)
        if session.left_s > 0 and (combined := self._combined_trial()):  # step 8
            log.debug("tune: timing the combination %s", combined.name)
            session.time_trial(combined)
            self._time_again_if_unsteady(combined)
        by_record = {trial.record: trial for trial in self.trials}
        for record in comparison.to_time_again(list(by_record)):  # step 9
            trial, starts = by_record[record], list(record.starts)
            if trial.start_s < session.left_s:
                log.debug("tune: timing %s again, to rule out noise", trial.name)
                session.time_trial(trial)
            if record.starts == starts and not record.failure:
                break  # the time is up, or the machine has become busy

    def _time_again_if_unsteady(self, trial: Trial) -> None:
        if trial.doubt and trial.start_s < self.session.left_s:
            log.debug("tune: timing %s again, since it was not steady", trial.name)
            self.session.time_trial(trial)

    def _time_promising(self, waiting: list[Trial], limit: int, ratio: float = 1) -> None:
        """Times and removes up to `limit` of `waiting`, the fastest by estimate first.

        Stops at one estimated to take `ratio` times as long as the baseline. The estimates are
        recalibrated after each trial."""
        for _ in range(min(limit, len(waiting))):
            if self.session.left_s <= 0:
                return
            machine = self.base.inputs.machine
            machine = apply_measurements(machine, learn(machine, self.observations()))
            seconds = {
                trial: estimate(trial.launch.plan, self.session.turn, machine).turn_seconds
                for trial in (self.trials[0], *waiting)
            }
            best = min(waiting, key=seconds.__getitem__)
            baseline_s = seconds[self.trials[0]]
            log.debug(
                "tune: %s should take %.1f s, against %.1f s", best.name, seconds[best], baseline_s
            )
            if seconds[best] >= baseline_s * ratio:
                return
            waiting.remove(best)
            self._time_alternative(best)

    def observations(self) -> list[Observation]:
        """The steady timings to calibrate with. Estimates with paging or a draft are too rough."""
        found = list(self.session.observations)
        for trial in self.trials:
            timing = None if trial.doubt else trial.median_timing
            if timing and trial.choices.keys().isdisjoint(_UNMODELLED):
                found.append(Observation(trial.launch.plan, timing))
        return [o for o in found if not (o.plan.config.paging or o.plan.config.speculation)]

    def _add_trial(self, choices: Choices, plan: Plan) -> Trial:
        launch = build_launch(self.job, self.files.paths, plan)
        name = " ".join(words_of_choices(choices))
        record = comparison.TrialTimes(changes=len(choices.keys() - _PART_OF_A_CHANGE))
        self.trials.append(Trial(name, launch, choices, record=record))
        return self.trials[-1]

    def _time_alternative(self, alternative: Trial) -> None:
        timed, ubatch = self.session.timed_turn, alternative.launch.plan.config.ubatch
        # Skip a larger micro-batch if the shortened prompt would not fill it.
        is_cut = timed and timed.prompt < self.session.turn.prompt and timed.prompt < ubatch
        if is_cut and ubatch > self.base.config.ubatch:
            log.debug("tune: skipping %s, since the timed prompt is too short", alternative.name)
            return
        if plan := replan_with_flags(self.job, self.base, alternative.choices):
            alternative.launch = build_launch(self.job, self.files.paths, plan)
            self.session.time_trial(alternative)
        else:
            alternative.record.failure = NO_ROOM

    def _calibrate(self, calibration: CalibrationRun) -> None:
        if self.session.left_s <= 0:
            return
        plan = replan_with_flags(self.job, self.base, *calibration)
        if plan and plan.placement.devices:
            self.session.run_calibration(build_launch(self.job, self.files.paths, plan))

    def _combined_trial(self) -> Trial | None:
        """A trial with every change that was faster on its own, and the best value of each flag."""
        own, *alternatives = self.trials
        gains = {
            r: comparison.gain(r.record, own.record) for r in alternatives if r.record.is_timed
        }
        choices: dict[str, str] = {}
        for alternative in sorted(gains, key=gains.__getitem__):
            if gains[alternative] >= comparison.MIN_GAIN:
                if "--spec-type" in alternative.choices:  # one way of drafting replaces another
                    choices = {f: value for f, value in choices.items() if f not in DRAFT_FLAGS}
                choices |= alternative.choices
        if not choices or any(alternative.choices == choices for alternative in alternatives):
            return None
        plan = replan_with_flags(self.job, self.base, choices)
        return self._add_trial(choices, plan) if plan else None


def _find_calibration_runs(job: Job, base: Plan) -> list[CalibrationRun]:
    """Runs with some weights in RAM, and a run on each kind of GPU if there are several kinds."""
    machine, usual = base.inputs.machine, allowed.usual_ubatch(base.inputs)
    if not base.placement.devices or machine.has_unified_memory or base.config.paging:
        return []
    plain = {"-ub": str(usual)} if may_tune(job, "-ub") else {}
    if base.chooses_mtp:
        plain |= NO_MTP
        base = replan_with_flags(job.without_probe(), base, NO_MTP, machine) or base
    wanted = []
    for pinned in (False, True) if machine.can_pin_ram else (False,):
        mode = {
            flag: value
            for flag, value in load_mode_flag(job, pinned).items()
            if may_tune(job, flag)
        }
        # If the plan has weights in RAM, an alternative already times the other load mode.
        if not pinned or (mode and not base.ram_weight_bytes):
            wanted.append(CalibrationRun({**plain, **mode}, _reduce_vram(base)))
    kinds = {device.description: device for device in reversed(base.placement.devices)}
    if len(kinds) > 1 and not _user_chose_devices(job):
        for device in kinds.values():
            others = tuple(other for other in machine.all_devices if other.name != device.name)
            wanted.append(
                CalibrationRun(plain, structs.replace(machine, devices=(device,), others=others))
            )
    return wanted


def _user_chose_devices(job: Job) -> bool:
    settings = job.settings
    return bool(
        settings.devices
        or settings.tensor_split
        or settings.override_tensor
        or settings.split_mode != "layer"
    )


def _reduce_vram(base: Plan) -> Machine:
    """A machine on which a third of the GPUs' weights would move to RAM."""
    machine, pools = base.inputs.machine, {pool.name: pool for pool in base.device_pools}
    devices = []
    for device in machine.devices:
        pool = pools[device.name]
        less_bytes = min(pool.bytes_of("weights") // 3, _MAX_MOVED_BYTES // len(machine.devices))
        free_bytes = pool.planned_bytes + pool.margin_bytes - less_bytes
        devices.append(structs.replace(device, free_bytes=free_bytes))
    return structs.replace(machine, devices=tuple(devices))


def _stock_command(job: Job, files: ModelFiles, base: Plan) -> Command | None:
    """The user's command as llama-server would run it alone, with the plan's context and limits.

    Returns None if it would not fit. The server assumes unlimited RAM, and would not notice."""
    settings = base.inputs.settings
    as_stock: Changes = {
        Settings.ctx_size: base.context,
        Settings.cache_type_k: settings.cache_type_k or "f16",
        Settings.cache_type_v: settings.cache_type_v or "f16",
    }
    has_other_type = base.candidate.type_k != as_stock[Settings.cache_type_k]
    if has_other_type and not what_if(base, Change(as_stock)):
        return None
    added = [a for decision, a in spelled_decisions(base) if decision.setting is Settings.ctx_size]
    # Stock llama-server would fill each GPU, ignoring --vram and other servers' reservations.
    withheld_mib = [
        max((device.detected_bytes or 0) - device.free_bytes, device.reserved_bytes) // MIB
        for device in base.inputs.machine.devices
    ]
    if any(withheld_mib) and job.build.has("--fit-target"):
        targets = ",".join(str(mib + _STOCK_FIT_TARGET_MIB) for mib in withheld_mib)
        added.append(argument_for("--fit-target", targets))
    return build_command(job.server().program, job.build, job.arguments, added, files.paths)
