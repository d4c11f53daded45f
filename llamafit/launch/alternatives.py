"""The user's command with one change: suggestions that would fit, and offers that are faster."""

from collections.abc import Sequence
from typing import NamedTuple

from llamafit.advice import Advice
from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.llamacpp.command import words_of
from llamafit.llamacpp.settings import Changes, Settings
from llamafit.model.companions import kind_by_header, suspects_beside
from llamafit.model.drafts import MTP, kind_of
from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.planner.offers import MtpFile, could_draft, offers
from llamafit.planner.plan import Plan
from llamafit.planner.speed_tables import ContextGrid, DepthSpeeds, grid, speeds_by_depth
from llamafit.planner.suggestions import suggestions
from llamafit.shell import ShellCommand, without_variables


class AdvisedCommand(NamedTuple):
    advice: Advice
    command: ShellCommand  # the user's, with the advice followed


def suggested_commands(job: Job, plan: Plan, command: str) -> list[AdvisedCommand]:
    """For a plan that does not fit. `command` is the word after `llamafit` in each."""
    return [
        AdvisedCommand(advice, changed_command(job, command, advice.changes, advice.options))
        for advice in ([] if plan.fits else suggestions(plan))
        if is_possible(job, advice.changes)
    ]


def is_possible(job: Job, changes: Changes) -> bool:
    """No command line can take back what a config file sets."""
    dropped = {setting for setting, value in changes.items() if value is None}
    return not any(a.origin == "config" and a.setting in dropped for a in job.arguments)


def changed_command(
    job: Job, command: str, changes: Changes, options: Sequence[tuple[str, str]] = ()
) -> ShellCommand:
    """The user's command with these settings of the Request, and these of llamafit's options."""
    stale = {name for name, _ in options}
    if Settings.gpu_only in changes:
        stale.add("--gpu-only")
    kept = [argument for argument in job.line_arguments if argument.setting not in changes]
    argv = ["llamafit", command, *words_of(kept)]
    argv += [word for group in job.options.typed if group[0] not in stale for word in group]
    argv += [word for option in options for word in option]
    for key, value in changes.items():
        if value is not None:
            text = ",".join(value) if isinstance(value, tuple) else str(value)
            argv += [key.flags[0], text]
    variables = [a.variable for a in job.arguments if a.variable and a.setting in changes]
    if Settings.gpu_only in changes and job.environment.get("LLAMAFIT_GPU_ONLY"):
        variables.append("LLAMAFIT_GPU_ONLY")
    return without_variables(variables, argv)


def offered_commands(job: Job, plan: Plan, command: str) -> list[AdvisedCommand]:
    """`command` is the word after `llamafit` in each."""
    return [
        AdvisedCommand(offer, changed_command(job, command, offer.changes))
        for offer in offers(plan, _mtp_file_beside(job, plan))
        if is_possible(job, offer.changes) and _changes_the_line(job, offer)
    ]


def _changes_the_line(job: Job, offer: Advice) -> bool:
    """No command can drop a draft that `tune` chose, since the user's line does not have it."""
    given = {argument.setting for argument in job.arguments}
    return any(value is not None or key in given for key, value in offer.changes.items())


def _mtp_file_beside(job: Job, plan: Plan) -> MtpFile | None:
    model, model_path = plan.inputs.model, job.settings.model
    if not model_path or not plan.fits or not could_draft(plan.inputs):
        return None
    for path in suspects_beside(model_path):
        try:
            header = read_parts(path)
            draft = read_model(path, header) if kind_by_header(header) == "draft" else None
        except InputError:  # a neighbour's fault is not this plan's
            continue
        if draft and kind_of(draft) == MTP and draft.vocabulary == model.vocabulary:
            return MtpFile(path, draft)
    return None


class Explanation(NamedTuple):
    planned: PlannedLaunch
    grid: ContextGrid
    depth_speeds: DepthSpeeds
    suggestions: list[AdvisedCommand]
    offers: list[AdvisedCommand]


def explanation_of(job: Job, planned: PlannedLaunch) -> Explanation:
    plan = planned.plan
    return Explanation(
        planned,
        grid(plan),
        speeds_by_depth(plan),
        suggested_commands(job, plan, "explain"),
        offered_commands(job, plan, "explain"),
    )
