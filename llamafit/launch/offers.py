"""What would make a plan faster: the user's command again, each time with one such change."""

from typing import NamedTuple

from llamafit.core.errors import InputError
from llamafit.core.shell import ShellCommand
from llamafit.launch.job import Job
from llamafit.launch.suggestions import changed_command, is_possible
from llamafit.model.companions import kind_by_header, suspects_beside
from llamafit.model.drafts import MTP, kind_of
from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.planner.offers import MtpFile, Offer, could_draft, offers
from llamafit.planner.plan import Plan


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
