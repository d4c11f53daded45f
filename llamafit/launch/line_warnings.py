"""Warnings about the command line itself, whatever the model and the plan."""

from collections.abc import Iterator

from llamafit.advice import Advice, Warn
from llamafit.launch.job import Job
from llamafit.llamacpp.arguments import Argument, Reading
from llamafit.llamacpp.command import Command
from llamafit.llamacpp.secrets import masked, masked_words


def line_warnings(job: Job) -> Iterator[Advice]:
    if job.why_unread:
        return
    for argument in job.arguments:
        if argument.surprise:
            yield _how_it_was_read(argument, *argument.surprise)
        is_listed = job.found.assumes_build or all(map(job.build.has, argument.words[:1]))
        if argument.origin == "line" and not is_listed:
            yield Advice(Warn.UNLISTED_FLAG, flag=masked(argument.words[0]))


def environment_warnings(command: Command, program: str) -> Iterator[Advice]:
    """The variables to unset, for a user who runs only the command's printed flags."""
    if command.unset:
        yield Advice(Warn.UNSET_VARIABLES, program=program, names=command.unset)


def _how_it_was_read(argument: Argument, reading: Reading, given: str) -> Advice:
    words = " ".join(masked_words(argument.words))
    match reading:
        case Reading.OTHER_VALUE:
            return Advice(Warn.READ_AS, given=given, words=words)
        case Reading.OFF:
            return Advice(Warn.VARIABLE_IS_OFF, given=given, variable=argument.variable)
        case Reading.TRANSLATED:
            return Advice(Warn.FLAGS_TRANSLATED, given=given, words=words)
        case Reading.SUPERSEDED:
            return Advice(Warn.FLAGS_SUPERSEDED, given=given)
