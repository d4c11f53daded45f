"""Starts a plan, works it to its peak, compares, and stops it."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from llamafit.core import store
from llamafit.core.units import GIB, MIB, Size
from llamafit.launch import trial
from llamafit.launch.check import workload
from llamafit.launch.check.learning import learn
from llamafit.launch.check.meter import MemoryMeter
from llamafit.launch.check.spill import spill_found
from llamafit.launch.check.verdict import Verdict
from llamafit.launch.download import fetch
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, plan_launch
from llamafit.launch.record import record
from llamafit.machine.nvml import read_cards
from llamafit.model.sources import ModelFiles
from llamafit.planner.plan import Plan

_WIDER_MARGINS = (512 * MIB, GIB, 2 * GIB, 4 * GIB)

# A request's time limit is there to end a server that hangs, so it is far beyond any estimate.
_LEAST_LIMIT_S = 120
_SLOWEST_SHARE = 0.05  # of the estimated speed
_SLOWEST_TPS = 20  # for a small model, whose estimate leaves out the server's own work


class CheckObserver(Protocol):
    """Whoever shows how the check goes."""

    def started(self, planned: PlannedLaunch) -> None: ...

    def retrying(self, margin_bytes: int) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Gives a function that takes the stage and the share that is done."""


def check(job: Job, observer: CheckObserver) -> tuple[PlannedLaunch, Verdict | None]:
    """No verdict: nothing was started."""
    files = fetch(job)
    if isinstance(files, PlannedLaunch):
        return files, None
    planned, verdict = _try(job, files, observer)
    if not verdict:
        return planned, None
    survivor = None if verdict.failure else verdict
    if verdict.out_of_memory and (found := _margin_that_holds(job, files, planned, observer)):
        margin_bytes, survivor = found
        verdict = verdict._replace(tried_margin_bytes=margin_bytes)
    return planned, learn(planned.plan, verdict, survivor)


def _try(
    job: Job, files: ModelFiles, observer: CheckObserver, is_retry: bool = False
) -> tuple[PlannedLaunch, Verdict | None]:
    with contextlib.ExitStack() as stack:
        with store.launch_lock():
            planned, cards = plan_launch(job, files), read_cards()
            if job.options.dry_run or not planned.may_start(job):
                return planned, None
            plan = planned.plan
            more_flags: list[tuple[str, ...]] = list(workload.SERVER_FLAGS)
            if not plan.inputs.model.traits.cache:
                more_flags.append(("--embeddings",))
            running = stack.enter_context(
                trial.started(planned.command, job.build, job.environment, more_flags)
            )
            meter = MemoryMeter(record(planned, running.server.pid), cards)
        if not is_retry:
            observer.started(planned)
        try:
            with meter.running(), observer.progress() as advance:
                running.wait_until_ready()
                refused = _work(running, plan, advance)
            meter.finish(plan, job.list_devices)
        except trial.ServerDiedError as death:
            return planned, Verdict(meter.readings(plan), [], str(death), death.out_of_memory)
        readings = meter.readings(plan)
        # Managed memory is made to move, and NVML does not count it as the process's.
        is_managed = "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in job.environment
        spill = None if is_managed else spill_found(plan, readings, running.server.pid)
        return planned, Verdict(readings, refused, spill, out_of_memory=bool(spill))


def _work(
    running: trial.TrialServer, plan: Plan, advance: Callable[[str, float], None]
) -> list[str]:
    """Reports each stage and the share that is done. Returns what the server refused."""
    total, done, refused = sum(step.work for step in workload.steps(plan)), 0, {}
    for step in workload.steps(plan):
        advance(step.stage, done / total)
        limit_s = _time_limit_s(plan, step)
        try:
            status, reply = running.call(step.path, step.body, limit_s)
        except TimeoutError:
            running.require_no_failed_allocation()
            if spill := spill_found(plan, [], running.server.pid):
                raise trial.ServerDiedError(spill, out_of_memory=True) from None
            why = f"{step.stage}: the server did not answer in {limit_s:.0f} s, and was stopped."
            raise trial.ServerDiedError(why, out_of_memory=False) from None
        if status != 200:
            refused[step.stage] = f"{step.stage} got HTTP {status}: {reply[:160]}"
        done += step.work
    running.require_no_failed_allocation()
    return list(refused.values())


def _time_limit_s(plan: Plan, step: workload.Step) -> float:
    return _LEAST_LIMIT_S + step.work / min(plan.speed.prompt_tps * _SLOWEST_SHARE, _SLOWEST_TPS)


def _margin_that_holds(
    job: Job, files: ModelFiles, failed: PlannedLaunch, observer: CheckObserver
) -> tuple[int, Verdict] | None:
    """A server that died does not tell how much it lacked, so wider margins are tried."""
    widest = max(pool.margin_bytes for pool in failed.plan.pools)
    for margin in (margin for margin in _WIDER_MARGINS if margin > widest):
        observer.retrying(margin)
        options = replace(job.options, margin=Size(margin), force=False)
        _, verdict = _try(replace(job, options=options), files, observer, is_retry=True)
        if verdict is None:
            return None
        if verdict.held:
            return margin, verdict
    return None
