"""A progress bar on stderr, for a terminal only."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from llamafit.report.page import console_for
from llamafit.text import printable

PATIENCE_S = 1.0


@contextlib.contextmanager
def progress_bar(first_stage: str, quiet: bool) -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes the stage and the share that is done."""
    console = console_for(sys.stderr)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    hidden = quiet or not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
        task = progress.add_task(first_stage, total=1)
        yield lambda stage, done: progress.update(
            task, description=printable(stage), completed=done
        )


@contextlib.contextmanager
def progress_when_slow(quiet: bool) -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes the stage and the share that is done."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        update: Callable[[str, float], None] | None = None

        def on_progress(stage: str, done: float) -> None:
            nonlocal update
            is_slow = time.monotonic() - started >= PATIENCE_S
            if not update and is_slow and not quiet and _is_watched():
                update = stack.enter_context(progress_bar("", quiet))
            if update:
                update(stage, done)

        yield on_progress


def _is_watched() -> bool:
    return sys.stderr.isatty()
