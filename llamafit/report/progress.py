"""A progress bar on stderr, for a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from llamafit.core.text import printable
from llamafit.report.page import console_for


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
