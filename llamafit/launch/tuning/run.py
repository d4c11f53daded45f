"""The whole of `tune`, from the job to the profile."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import psutil

from llamafit.core import store
from llamafit.core.errors import InputError
from llamafit.launch.download import fetch
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, plan_inputs, with_command
from llamafit.launch.probing import probed_plan
from llamafit.launch.tuning.conclusion import conclude
from llamafit.launch.tuning.contest import Contest
from llamafit.launch.tuning.result import Tuning
from llamafit.launch.tuning.session import TimingSession
from llamafit.machine import profile

_GLANCE_S = 0.3
_BUSY_PERCENT = 30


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
        return best._replace(warnings=list(dict.fromkeys(planned.warnings + best.warnings))), tuning


def forget() -> Path | None:
    """Removes all that `tune` and `check` have measured. Returns its file, if there was one."""
    return profile.forget()


def _busy_machine() -> list[str]:
    percent = psutil.cpu_percent(_GLANCE_S)
    if percent < _BUSY_PERCENT:
        return []
    return [
        f"Other programs are using {percent:.0f}% of the CPU, so what is measured will be too "
        "slow. Tune again when the machine is idle."
    ]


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
