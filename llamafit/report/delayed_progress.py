"""Progress for work that is usually quick: nothing shows until it has taken a second."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

PATIENCE_S = 1.0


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
                from llamafit.report.progress import progress_bar  # slow to import

                update = stack.enter_context(progress_bar("", quiet))
            if update:
                update(stage, done)

        yield on_progress


def _is_watched() -> bool:
    return sys.stderr.isatty()
