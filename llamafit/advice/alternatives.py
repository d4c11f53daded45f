"""The user's command with one change, and the plan that this command really gives."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from llamafit.errors import LlamafitError
from llamafit.launch.input_checks import check_inputs
from llamafit.launch.job import Job
from llamafit.launch.steps import ModelLaunch, choose_plan
from llamafit.launch.wording import context_and_speed
from llamafit.llamacpp.command import words_of, words_of_changes
from llamafit.llamacpp.settings import Changes, Settings
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change, Outcome, changed_inputs
from llamafit.shell import ShellCommand, without_variables
from llamafit.units import format_rate

log = logging.getLogger(__name__)


class Alternative(NamedTuple):
    """An offer, a suggestion or a smaller quant, as it is shown."""

    why: str  # sentences, of which the last has no full stop
    outcome: Outcome
    command: ShellCommand | None  # None for a quant whose file is not known


def plan_changed_command(launch: ModelLaunch, change: Change) -> Plan | None:
    """Plan the command with this change by the steps of a launch, with its own probes.

    The plan may be a refusal. Return None if the command cannot be typed, or would be an error."""
    removed = {setting for setting, value in change.settings.items() if value is None}
    if any(a.origin == "config" and a.setting in removed for a in launch.job.arguments):
        return None  # no flag takes back what config.ini says
    log.debug("advice: planning with %s", flags_of(change.settings) or "a flag less")
    inputs = changed_inputs(launch.inputs, change)
    try:
        job = launch.job.change_settings(change.settings).without_force()
        check_inputs(inputs, force=False)
        return choose_plan(job, inputs)
    except LlamafitError as error:  # advice must not fail the launch
        log.debug("advice: %s", error)
        return None


def confirm(launch: ModelLaunch, change: Change) -> Outcome | None:
    """Return what the command with this change gives, or None if that does not fit.

    `what_if` only estimates this. A probe of the other flags can find other sizes, and so can turn
    a small gain into a loss."""
    plan = plan_changed_command(launch, change)
    return Outcome(change, launch.plan, plan) if plan and plan.fits else None


def changed_command(
    job: Job, command: str, changes: Changes, options: Sequence[tuple[str, str]] = ()
) -> ShellCommand:
    """Return the user's command with these changes to the server's settings and our options."""
    replaced = {name for name, _ in options}
    if Settings.gpu_only in changes:
        replaced.add("--gpu-only")
    kept = [argument for argument in job.line_arguments if argument.setting not in changes]
    argv = ["llamafit", command, *words_of(kept)]
    argv += [word for group in job.options.typed if group[0] not in replaced for word in group]
    argv += [word for option in options for word in option]
    argv += [word for words in words_of_changes(changes) for word in words]
    variables = [a.variable for a in job.arguments if a.variable and a.setting in changes]
    if Settings.gpu_only in changes and job.environment.get("LLAMAFIT_GPU_ONLY"):
        variables.append("LLAMAFIT_GPU_ONLY")
    return without_variables(variables, argv)


def flags_of(changes: Changes) -> str:
    return " ".join(word for words in words_of_changes(changes) for word in words)


def what_it_gives(plan: Plan) -> str:
    """Return the context and the speeds of a plan that is not the one on screen."""
    if not plan.config.generates:
        return context_and_speed(plan)
    full = format_rate(plan.full_speed.generation_tps)
    return f"{context_and_speed(plan)} and {full} when it is full"
