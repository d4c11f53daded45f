"""What a contest showed, and what the profile keeps of it."""

import time
from dataclasses import replace

from llamafit.core.machine import Measurement
from llamafit.core.measurements import with_measurements
from llamafit.core.units import MIB
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.preferences import Choices, is_open, winner_key
from llamafit.launch.tuning import candidates, race
from llamafit.launch.tuning.contest import Contest
from llamafit.launch.tuning.learning import estimate, learn
from llamafit.launch.tuning.result import TunedRow, Tuning
from llamafit.launch.tuning.session import Contender
from llamafit.launch.tuning.stopwatch import Timing
from llamafit.machine import profile
from llamafit.machine.measured import file_measurements
from llamafit.machine.profile import Profile, Winner
from llamafit.memory.loading import is_mapped
from llamafit.planner.decide import solve
from llamafit.planner.plan import Plan

# A smaller model lives in the processors' caches, and its time is mostly the server's own.
_SMALLEST_TEACHER_BYTES = 256 * MIB
_SLOWEST_GBPS = 0.1  # below one lane of the first PCIe, and so below any RAM or link


def conclude(contest: Contest, interrupted: bool) -> tuple[PlannedLaunch, Tuning]:
    """The launch is the winner's."""
    contenders, session = contest.contenders, contest.session
    best = race.winner([contender.record for contender in contenders])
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


def _learnt(contest: Contest) -> tuple[list[Measurement], list[str]]:
    machine, config = contest.base.inputs.machine, contest.base.config
    if config.paging or config.speculation:
        what = "reads experts from disk" if config.paging else "drafts tokens"
        return [], [f"A plan that {what} teaches nothing sure about the machine."]
    learnt = learn(machine, contest.observations())
    if any(m.figure.endswith("_gbps") and m.value < _SLOWEST_GBPS for m in learnt):
        disturbed = "No hardware is as slow as these times, so they teach nothing about it."
        return [], [f"{disturbed} Tune again when the machine is idle."]
    if not learnt or config.model.size_bytes >= _SMALLEST_TEACHER_BYTES:
        return learnt, []
    rough = "So small a model gives only rough figures. Tune a larger one to replace them."
    return [m for m in learnt if not machine.measured(m.place, m.figure)], [rough]


def _keep(
    contest: Contest, winner: Contender, learnt: list[Measurement], interrupted: bool
) -> profile.SaveResult:
    base = contest.base
    choices = {**winner.choices, **_choices_against_losers(contest, winner, learnt)}
    spilled_bytes = winner.launch.plan.spilled_bytes
    kept = Winner(base.inputs.model.name, choices, spilled_bytes, time.time(), base.inputs.turn)

    def change(stored: Profile) -> None:
        file_measurements(stored, base.inputs.machine, learnt)
        # An unfinished run that found nothing does not overrule an earlier one.
        if choices or not interrupted:
            stored.winners[winner_key(contest.job, base)] = kept

    return profile.update(change)


def _choices_against_losers(
    contest: Contest, winner: Contender, learnt: list[Measurement]
) -> Choices:
    """With the new figures, the planner might prefer a plan that was just timed as slower."""
    inputs, won = contest.base.inputs, winner.launch.plan
    afresh = solve(replace(inputs, machine=with_measurements(inputs.machine, learnt)))
    losers = [
        contender.launch.plan
        for contender in contest.contenders
        if contender.record.is_timed and race.gain(contender.record, winner.record) < 0
    ]
    choices: dict[str, str] = {}
    if afresh.config.ubatch in {plan.config.ubatch for plan in losers} - {won.config.ubatch}:
        choices["-ub"] = str(won.config.ubatch)
    if _is_pinned(afresh) in {_is_pinned(plan) for plan in losers} - {_is_pinned(won)}:
        choices |= candidates.loading(contest.job, _is_pinned(won))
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
