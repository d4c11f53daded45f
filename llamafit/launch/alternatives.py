"""The user's command with one change: suggestions that make it fit, and offers that are faster."""

from collections.abc import Sequence
from typing import NamedTuple

from llamafit.advice import Advice
from llamafit.launch.job import Job
from llamafit.launch.smaller_quants import SmallerModel, smaller_model
from llamafit.launch.unused_drafts import unused_drafts
from llamafit.llamacpp.command import words_of, words_of_changes
from llamafit.llamacpp.settings import Changes, Settings
from llamafit.planner.offers import offers
from llamafit.planner.plan import Plan
from llamafit.planner.suggestions import faster_placement, suggestions
from llamafit.shell import ShellCommand, without_variables


class AdvisedCommand(NamedTuple):
    advice: Advice
    command: ShellCommand  # the user's command, with the advice applied


class Alternatives(NamedTuple):
    """All that a screen proposes in place of the user's command."""

    suggestions: Sequence[AdvisedCommand] = ()
    offers: Sequence[AdvisedCommand] = ()
    smaller: SmallerModel = SmallerModel()
    smaller_command: ShellCommand | None = None  # None if the quant's file is not known
    placement: AdvisedCommand | None = None  # without the user's -ngl, -ot and -ts


def alternatives_for(job: Job, plan: Plan, command: str) -> Alternatives:
    """`command` is llamafit's subcommand."""
    smaller = smaller_model(job, plan, may_connect=command == "explain")
    changes = smaller.quant.changes if smaller.quant else None
    return Alternatives(
        suggested_commands(job, plan, command),
        offered_commands(job, plan, command),
        smaller,
        _changed_command(job, command, changes) if changes else None,
        _placement_command(job, plan, command),
    )


def _placement_command(job: Job, plan: Plan, command: str) -> AdvisedCommand | None:
    advice = faster_placement(plan)
    if not advice or not _is_possible(job, advice.changes):
        return None
    return AdvisedCommand(advice, _changed_command(job, command, advice.changes))


def suggested_commands(job: Job, plan: Plan, command: str) -> list[AdvisedCommand]:
    """Commands that would fit, if the plan does not. `command` is llamafit's subcommand."""
    if not plan.is_refused:
        return []
    return [
        AdvisedCommand(advice, _changed_command(job, command, advice.changes, advice.options))
        for advice in suggestions(plan)
        if _is_possible(job, advice.changes)
    ]


def offered_commands(job: Job, plan: Plan, command: str) -> list[AdvisedCommand]:
    """A command for each of the planner's offers. `command` is llamafit's subcommand."""
    if command == "tune":
        return []  # it times them itself
    drafts = unused_drafts(job, plan, may_connect=command == "explain")
    return [
        AdvisedCommand(offer, _changed_command(job, command, offer.changes))
        for offer in offers(plan, drafts)
        if _is_possible(job, offer.changes) and _changes_the_line(job, offer)
    ]


def _is_possible(job: Job, changes: Changes) -> bool:
    """Whether a command line can make these changes. It cannot unset a config file's setting."""
    dropped = {setting for setting, value in changes.items() if value is None}
    return not any(a.origin == "config" and a.setting in dropped for a in job.arguments)


def _changes_the_line(job: Job, offer: Advice) -> bool:
    """False if the offer only drops a flag that the user did not give, such as a tuned draft."""
    given = {argument.setting for argument in job.arguments}
    return any(value is not None or setting in given for setting, value in offer.changes.items())


def _changed_command(
    job: Job, command: str, changes: Changes, options: Sequence[tuple[str, str]] = ()
) -> ShellCommand:
    """The user's command with these changes to llama-server's settings and llamafit's options."""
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
