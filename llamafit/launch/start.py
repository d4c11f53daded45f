"""A `Launch` is what llamafit starts: one model, a router, or a line that has no plan."""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

from llamafit.errors import DoesNotFitError
from llamafit.hardware.launch_record import LaunchRecord, Reservation, Setup
from llamafit.launch.job import Job
from llamafit.launch.line_warnings import line_warnings
from llamafit.launch.record import write_record
from llamafit.launch.setup import describe_setup
from llamafit.llamacpp import process
from llamafit.llamacpp.command import Command, build_command, words_of
from llamafit.llamacpp.metrics import METRICS_VARIABLE
from llamafit.llamacpp.secrets import without_typed_keys
from llamafit.llamacpp.settings import Settings
from llamafit.options import OPTIONS

_LIMITS = ("--vram", "--ram", "--margin", "--gpu-only", "--users")
_NO_PLAN = "A server with no plan"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """`steps.ModelLaunch` and `multi.router.RouterLaunch` add the plans that these come from."""

    job: Job
    command: Command
    warnings: list[str]
    may_start: bool = True
    refusal_status: int = DoesNotFitError.status  # to exit with, if it may not
    summary: str = ""  # for its record
    reservations: tuple[Reservation, ...] = ()
    is_router: bool = False
    setup: Setup = Setup()
    has_lost_gpu: bool = False  # since an earlier start, so a smaller model is no cure

    def add_warnings(self, *warnings: str) -> Self:
        return replace(self, warnings=[*self.warnings, *warnings])


def reserve_memory(launch: Launch, pid: int, is_trial: bool = False) -> LaunchRecord:
    """Record the launch under its server's PID, so that other launches leave its memory alone."""
    flags = list(words_of(launch.command.chosen))
    return write_record(
        pid, launch.summary, flags, launch.reservations, launch.is_router, launch.setup, is_trial
    )


def become_server(launch: Launch) -> NoReturn:
    """Replace this process with the server, which keeps its PID."""
    command = launch.command
    # `status` reads /metrics. A variable also reaches a router's models, and yields to the user's.
    environment = {METRICS_VARIABLE: "1"} | command.environment(launch.job.environment)
    process.become(command.argv(secrets=True), environment)


def environment_warnings(command: Command, program: str) -> list[str]:
    """Name the variables to set or unset, for a user who runs only the command's printed flags."""
    warnings = []
    if command.unset:
        warnings.append(f"Run {program} without {', '.join(command.unset)} in its environment.")
    for name, value in command.variables.items():
        warnings.append(f"Run {program} with {name} set to {value}.")
    if command.hf_token:
        warnings.append(f"Run {program} with HF_TOKEN set to the preset's hf-token.")
    return warnings


def unplanned_launch(job: Job, why: str | None) -> Launch:
    """Return the user's own command. `why` is None if the server will only print something."""
    if not job.found.unknown_fork:
        job.server()  # raises if there is none
    command = build_command(job.found.program, job.build, job.arguments)
    if why is None:
        return Launch(job=job, command=command, warnings=[])
    why = without_typed_keys(why, command.argv(secrets=True))
    end = "" if why.endswith((".", "?")) else "."
    warnings = [f"The line is passed on with no plan: {why}{end}"]
    given = (option.name for option in OPTIONS if getattr(job.options, option.field))
    if limits := [name for name in given if name in _LIMITS]:
        warnings.append(f"With no plan, the server is not held to {', '.join(limits)}.")
    if job.found.unknown_fork:
        may_sleep = Settings.sleep_idle_seconds.flags[0] in command.argv()
    else:  # a router's preset, or a config file that was not read, may set it
        may_sleep = bool(job.why_unread) or not job.names_model
    setup = describe_setup(job, _NO_PLAN, may_sleep=may_sleep)
    return Launch(
        job=job,
        command=command,
        warnings=[*warnings, *line_warnings(job)],
        summary=_NO_PLAN,
        setup=setup,
    )
