"""A launch with no plan: for a line that llamafit does not understand, or one such as --version."""

from typing import NamedTuple

from llamafit.advice import Advice, Warn
from llamafit.launch.job import Job
from llamafit.launch.line_warnings import line_warnings
from llamafit.llamacpp.command import Command, build_command
from llamafit.llamacpp.secrets import without_typed_keys
from llamafit.options import OPTIONS

_LIMITS = ("--vram", "--ram", "--margin", "--gpu-only", "--users")


class UnplannedLaunch(NamedTuple):
    command: Command
    warnings: list[Advice]


def unplanned_launch(job: Job, why: str | None) -> UnplannedLaunch:
    """The user's own command. `why` is None if the server will only print something."""
    if not job.found.unknown_fork:
        job.server()  # raises if there is none
    command = build_command(job.found.program, job.build, job.arguments)
    if why is None:
        return UnplannedLaunch(command, [])
    why = without_typed_keys(why, command.argv(secrets=True))
    warnings = [Advice(Warn.NO_PLAN, why=why)]
    given = (option.name for option in OPTIONS if getattr(job.options, option.field))
    if limits := [name for name in given if name in _LIMITS]:
        warnings.append(Advice(Warn.LIMITS_NEED_A_PLAN, names=limits))
    return UnplannedLaunch(command, [*warnings, *line_warnings(job)])
