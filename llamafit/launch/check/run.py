"""Starts a plan, works it to its peak, compares, and stops it."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from llamafit.core import store
from llamafit.core.units import GIB, MIB, Size
from llamafit.launch.check import trial
from llamafit.launch.check.meter import MemoryMeter
from llamafit.launch.check.verdict import Verdict
from llamafit.launch.download import fetch
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, plan_launch
from llamafit.launch.record import record
from llamafit.machine.nvml import read_cards
from llamafit.model.sources import ModelFiles

_WIDER_MARGINS = (512 * MIB, GIB, 2 * GIB, 4 * GIB)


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
    if verdict and verdict.out_of_memory:
        verdict = verdict._replace(
            tried_margin_bytes=_margin_that_holds(job, files, planned, observer)
        )
    return planned, verdict


def _try(
    job: Job, files: ModelFiles, observer: CheckObserver, is_retry: bool = False
) -> tuple[PlannedLaunch, Verdict | None]:
    with contextlib.ExitStack() as stack:
        with store.launch_lock():
            planned, cards = plan_launch(job, files), read_cards()
            if job.options.dry_run or not planned.may_start(job):
                return planned, None
            plan = planned.plan
            running = stack.enter_context(trial.started(plan, planned.command, job.environment))
            meter = MemoryMeter(record(planned, running.server.pid), cards)
        if not is_retry:
            observer.started(planned)
        try:
            with meter.running(), observer.progress() as advance:
                running.wait_until_ready()
                refused = running.work(plan, advance)
            meter.finish(plan, job.list_devices)
        except trial.ServerDiedError as death:
            return planned, Verdict(meter.readings(plan), [], str(death), death.out_of_memory)
        return planned, Verdict(meter.readings(plan), refused)


def _margin_that_holds(
    job: Job, files: ModelFiles, failed: PlannedLaunch, observer: CheckObserver
) -> int | None:
    """A server that died does not tell how much it lacked, so wider margins are tried."""
    widest = max(pool.margin_bytes for pool in failed.plan.pools)
    for margin in (margin for margin in _WIDER_MARGINS if margin > widest):
        observer.retrying(margin)
        options = replace(job.options, margin=Size(margin), force=False)
        _, verdict = _try(replace(job, options=options), files, observer, is_retry=True)
        if verdict is None:
            return None
        if verdict.held:
            return margin
    return None
