"""The user's command with one change: suggestions that would fit, and offers that are faster."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.llamacpp import flags
from llamafit.llamacpp.command import words_of
from llamafit.model.companions import kind_by_header, suspects_beside
from llamafit.model.drafts import MTP, kind_of
from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.planner.offers import MtpFile, Offer, could_draft, offers
from llamafit.planner.plan import Plan, where
from llamafit.planner.speed_tables import ContextGrid, DepthSpeeds, grid, speeds_by_depth
from llamafit.planner.suggestions import ways_out
from llamafit.shell import ShellCommand, without_variables


class Suggestion(NamedTuple):
    why: str
    command: ShellCommand


def suggestions(job: Job, plan: Plan, command: str) -> list[Suggestion]:
    """`command` is the word after `llamafit` in each."""
    found = []
    for way in [] if plan.fits else ways_out(plan):
        if is_possible(job, way.changes):
            changed = changed_command(job, command, way.changes, way.options)
            found.append(Suggestion(f"{way.why} ({where(way.plan)})", changed))
    return found


def is_possible(job: Job, changes: Mapping[str, Any]) -> bool:
    """No command line can take back what a config file sets."""
    dropped = {setting for setting, value in changes.items() if value is None}
    return not any(a.origin == "config" and a.key in dropped for a in job.arguments)


def changed_command(
    job: Job, command: str, changes: Mapping[str, Any], options: Sequence[tuple[str, str]] = ()
) -> ShellCommand:
    """The user's command with these settings of the Request, and these of llamafit's options."""
    stale = {name for name, _ in options}
    if "placement.gpu_only" in changes:
        stale.add("--gpu-only")
    kept = [argument for argument in job.line_arguments if argument.key not in changes]
    argv = ["llamafit", command, *words_of(kept)]
    argv += [word for group in job.options.typed if group[0] not in stale for word in group]
    argv += [word for option in options for word in option]
    for key, value in changes.items():
        if value is not None:
            text = ",".join(value) if isinstance(value, tuple) else str(value)
            argv += [flags.USUAL_NAMES[key], text]
    variables = [a.variable for a in job.arguments if a.variable and a.key in changes]
    if "placement.gpu_only" in changes and job.environment.get("LLAMAFIT_GPU_ONLY"):
        variables.append("LLAMAFIT_GPU_ONLY")
    return without_variables(variables, argv)


class OfferedCommand(NamedTuple):
    offer: Offer
    command: ShellCommand


def offered_commands(job: Job, plan: Plan, command: str) -> list[OfferedCommand]:
    """`command` is the word after `llamafit` in each."""
    return [
        OfferedCommand(offer, changed_command(job, command, offer.changes))
        for offer in offers(plan, _mtp_file_beside(job, plan))
        if is_possible(job, offer.changes) and _changes_the_line(job, offer)
    ]


def _changes_the_line(job: Job, offer: Offer) -> bool:
    """No command can drop a draft that `tune` chose, since the user's line does not have it."""
    given = {argument.key for argument in job.arguments}
    return any(value is not None or key in given for key, value in offer.changes.items())


def _mtp_file_beside(job: Job, plan: Plan) -> MtpFile | None:
    model, model_path = plan.inputs.model, job.request.model.path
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
    suggestions: list[Suggestion]
    offers: list[OfferedCommand]


def explanation_of(job: Job, planned: PlannedLaunch) -> Explanation:
    plan = planned.plan
    return Explanation(
        planned,
        grid(plan),
        speeds_by_depth(plan),
        suggestions(job, plan, "explain"),
        offered_commands(job, plan, "explain"),
    )
