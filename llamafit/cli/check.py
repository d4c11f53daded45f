"""`llamafit check`: start the plan, work it to its peak, compare, and stop."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from llamafit import store
from llamafit.cli import output
from llamafit.cli.job import Job, read_job
from llamafit.cli.planning import Outcome, fetch, make_outcome
from llamafit.cli.record import record
from llamafit.errors import DoesNotFitError, LlamafitError
from llamafit.machine.nvml import read_cards
from llamafit.model.sources import Files
from llamafit.proof import trial
from llamafit.proof.meter import Meter
from llamafit.report.as_json import print_json
from llamafit.report.page import Page
from llamafit.report.verdict import Verdict, show_verdict, verdict_object
from llamafit.units import GIB, MIB, Size

_WIDER_MARGINS = (512 * MIB, GIB, 2 * GIB, 4 * GIB)


def run(words: list[str]) -> int:
    job = read_job("check", words)
    job.require_plannable()
    with output.refusals_as_json(job):
        files = fetch(job)
        outcome, verdict = (files, None) if isinstance(files, Outcome) else _try(job, files)
    if verdict is None:
        return output.conclude(job, outcome)
    if verdict.out_of_memory and isinstance(files, Files):
        verdict = verdict._replace(tried_margin_bytes=_margin_that_holds(job, files, outcome))
    if job.options.json:
        print_json(output.json_of(job, outcome) | verdict_object(verdict))
    else:
        show_verdict(Page(sys.stdout), verdict)
    if verdict.failure and not verdict.out_of_memory:
        return LlamafitError.status
    return 0 if verdict.held else DoesNotFitError.status


def _try(job: Job, files: Files, announce: bool = True) -> tuple[Outcome, Verdict | None]:
    """No verdict: nothing was started."""
    with contextlib.ExitStack() as stack:
        with store.launch_lock():
            outcome, cards = make_outcome(job, files), read_cards()
            if job.options.dry_run or not output.may_start(job, outcome):
                return outcome, None
            plan = outcome.plan
            running = stack.enter_context(trial.started(plan, outcome.command))
            meter = Meter(record(outcome, running.server.pid), cards)
        if announce:
            output.announce(job, outcome)
        try:
            with meter.running(), _progress(job.options.quiet) as advance:
                running.wait_until_ready()
                refused = running.work(plan, advance)
            meter.finish(plan, lambda: job.server().list_devices(job.request.rpc))
        except trial.ServerDiedError as death:
            return outcome, Verdict(meter.readings(plan), [], str(death), death.out_of_memory)
        return outcome, Verdict(meter.readings(plan), refused)


def _margin_that_holds(job: Job, files: Files, failed: Outcome) -> int | None:
    """A server that died does not tell how much it lacked, so wider margins are tried."""
    widest = max(pool.margin_bytes for pool in failed.plan.pools)
    for margin in (margin for margin in _WIDER_MARGINS if margin > widest):
        if not job.options.quiet:
            Page(sys.stderr).prose(f"Out of memory. Trying --margin {margin // MIB}M.", 0)
        options = replace(job.options, margin=Size(margin), force=False)
        _, verdict = _try(replace(job, options=options), files, announce=False)
        if verdict is None or verdict.held:
            return verdict and margin
    return None


@contextlib.contextmanager
def _progress(quiet: bool) -> Iterator[Callable[[str, float], None]]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    hidden = quiet or not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
        task = progress.add_task("Loading the model", total=1)
        yield lambda stage, share: progress.update(task, description=stage, completed=share)
