"""Warnings about the command line itself, whatever the model and the plan."""

from collections.abc import Iterator

from llamafit.launch.job import Job
from llamafit.llamacpp.arguments import Argument, Reading
from llamafit.llamacpp.secrets import masked, masked_words


def line_warnings(job: Job) -> Iterator[str]:
    if job.why_unread:
        return
    for argument in job.arguments:
        if argument.surprise:
            yield _how_it_was_read(argument, *argument.surprise)
        is_listed = job.found.assumes_build or all(map(job.build.has, argument.words[:1]))
        if argument.origin == "line" and not is_listed:
            yield f"This llama-server does not list {masked(argument.words[0])}, and may refuse it."


def _how_it_was_read(argument: Argument, reading: Reading, given: str) -> str:
    words = " ".join(masked_words(argument.words))
    match reading:
        case Reading.OTHER_VALUE:
            return f"{given} is read as {words}."
        case Reading.OFF:
            return f"llama-server takes {given} for off. To turn it on, set {argument.variable}=1."
        case Reading.TRANSLATED:
            return f"This llama-server no longer has {given}, so it gets {words}."
        case Reading.SUPERSEDED:
            return f"This llama-server no longer has {given}, so --load-mode decides."
