"""What to download instead of a model that is slow, is not fully offloaded, or does not fit.

That is a smaller quant: of the files beside the model and in its repository, or else of the usual
quants, by an estimate from the model's size. Where that takes a very small quant, or none is small
enough, it is a smaller model.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from llamafit.advice.alternatives import Alternative, changed_command, confirm, what_it_gives
from llamafit.advice.choose_quant import LOW_BITS, WORSE_ANSWERS, choose_quant, is_on_gpus
from llamafit.advice.in_the_way import Hint
from llamafit.advice.largest_models import (
    is_slow,
    lacks_memory,
    plan_without_flags,
    runs_poorly,
    smaller_model_sentence,
    with_every_device,
)
from llamafit.errors import LlamafitError
from llamafit.launch.job import Job
from llamafit.launch.names import search_command
from llamafit.launch.steps import ModelLaunch
from llamafit.llamacpp.settings import AnySetting, Changes, Settings
from llamafit.model import hub_files
from llamafit.model.companions import other_quants
from llamafit.model.files import File, read_local, shard_names
from llamafit.model.quants import USUAL_QUANTS, kind_of_file, requantized
from llamafit.model.repository import Repository
from llamafit.model.shape import Model, read_model
from llamafit.model.sources import wanted_model
from llamafit.planner.plan import Plan
from llamafit.planner.what_if import Change, Outcome, what_if
from llamafit.units import format_size

_MOST_OF_SIZE = 0.97  # a file that is hardly smaller is not worth its download
_LEAST_SPEEDUP = 1.15
_SAME_PARAMETERS = 0.02  # a quant may add an output layer, or leave out NextN blocks


class _QuantFile(NamedTuple):
    naming: Changes  # the settings that name it
    path: str | None = None  # if it is on disk
    download_bytes: int = 0
    open_file: Callable[[], File] | None = None  # to replace the estimate by its header


def advise_smaller(
    launch: ModelLaunch, command: str, hints: Sequence[Hint], with_figures: bool
) -> tuple[Alternative | None, str | None]:
    """Return a smaller quant, and a sentence on smaller models. Each is None if it is not needed.

    `command` is llamafit's subcommand. Only `explain` asks the hub. If `with_figures` is set, the
    quant's command is planned in full, and the text gives its context and speed."""
    job, plan = launch.job, launch.plan
    too_large = is_too_large(job, plan, hints)
    quant = None
    if lacks_memory(plan) or not plan.fully_offloaded:
        least_bits = 0 if too_large else LOW_BITS
        quant = _smaller_quant(launch, command, least_bits, with_figures)
    if too_large and not (quant and _is_good_enough(quant.outcome.after)):
        return quant, smaller_model_sentence(job, plan)
    return quant, None


def is_too_large(job: Job, plan: Plan, hints: Sequence[Hint] = ()) -> bool:
    """True if the plan runs poorly, and not for the build, another program or the user's flags."""
    machine = plan.inputs.machine
    if not runs_poorly(plan) or machine.has_cpu_only_build:
        return False
    if any(hint.is_whole_cause for hint in hints):
        return False
    without_flags = plan_without_flags(job, plan.inputs.model, with_every_device(job, machine))
    return without_flags is None or runs_poorly(without_flags)


def _is_good_enough(plan: Plan) -> bool:
    return plan.inputs.model.bits_per_weight >= LOW_BITS and not is_slow(plan)


def _smaller_quant(
    launch: ModelLaunch, command: str, least_bits: float, with_figures: bool
) -> Alternative | None:
    job, plan, model = launch.job, launch.plan, launch.plan.inputs.model
    in_repository = dict(_in_repository(job, model, may_connect=command == "explain"))
    files = dict(_beside(job, model)) | in_repository
    usual = []
    if len(in_repository) <= 1:  # otherwise the repository shows which quants exist
        usual = [requantized(model, kind) for kind in USUAL_QUANTS if kind.name != model.quant]
    quant = _choose_among(plan, files, usual, least_bits)
    if not quant or quant is model:
        return None
    file = files.get(quant)
    if file and with_figures:
        outcome = confirm(launch, Change(file.naming, model=quant, path=file.path))
    else:
        outcome = what_if(plan, Change(model=quant))
    if not outcome:
        return None
    if not lacks_memory(plan) and outcome.after.speedup_over(plan) < _LEAST_SPEEDUP:
        return None
    changed = changed_command(job, command, file.naming) if file else None
    return Alternative(_sentences(outcome, file, with_figures), outcome, changed)


def _choose_among(
    plan: Plan, files: dict[Model, _QuantFile], usual: Sequence[Model], least_bits: float
) -> Model | None:
    """Choose among the plan's own model, these files and the usual quants.

    Headers are megabytes long, so only a winner's is read. It replaces its estimate in `files`."""
    model = plan.inputs.model

    def is_smaller(quant: Model) -> bool:
        is_worth_download = quant.size_bytes <= model.size_bytes * _MOST_OF_SIZE
        return is_worth_download and quant.bits_per_weight >= least_bits

    @cache
    def plan_for(quant: Model) -> Plan | None:
        if quant is model:
            return plan
        outcome = what_if(plan, Change(model=quant))
        return outcome.after if outcome else None

    while True:
        groups = [[model, *filter(is_smaller, files)], list(filter(is_smaller, usual))]
        winner = choose_quant(groups, plan_for)
        if winner not in files or not (open_file := files[winner].open_file):
            return winner
        file = files.pop(winner)
        if exact := _read_header(open_file, winner.quant, model):
            files[exact] = file._replace(open_file=None)


def _read_header(open_file: Callable[[], File], quant: str, model: Model) -> Model | None:
    """Return None if the file cannot be read, or is of another model."""
    with contextlib.suppress(LlamafitError):  # an unrelated broken file must not fail this plan
        file = open_file()
        other = replace(read_model(file.name, file.header), quant=quant)
        difference = abs(other.parameters - model.parameters) / model.parameters
        if other.architecture == model.architecture and difference <= _SAME_PARAMETERS:
            return other
    return None


def _sentences(outcome: Outcome, file: _QuantFile | None, with_figures: bool) -> str:
    plan, quant = outcome.after, outcome.after.inputs.model
    if not file:
        name = f"Download {quant.quant} (about {format_size(quant.size_bytes)})"
    elif file.download_bytes:
        name = f"Download {quant.quant} ({format_size(file.download_bytes)})"
    else:
        name = f"Use your {quant.quant} ({format_size(quant.size_bytes)})"
    if is_on_gpus(plan):
        name += ", which fits on the GPU"
    sentences = [name]
    if with_figures:
        sentences.append(f"That gives {what_it_gives(plan)}")
    if quant.bits_per_weight < LOW_BITS:
        sentences.append(WORSE_ANSWERS)
    if not file:
        sentences.append(f"`{search_command(quant.name)}` shows which quants exist")
    return ". ".join(sentences)


def _estimate_from_size(model: Model, path: str, size_bytes: int) -> Model:
    return requantized(model, kind_of_file(hub_files.tag_of(path), size_bytes, model))


def _beside(job: Job, model: Model) -> Iterator[tuple[Model, _QuantFile]]:
    if job.settings.hf_repo or job.settings.model_url:
        return
    for path in other_quants(os.path.expanduser(job.settings.model or "")):
        with contextlib.suppress(OSError):
            size_bytes = sum(map(os.path.getsize, shard_names(path)))
            file = _QuantFile({Settings.model: path}, path, open_file=partial(read_local, path))
            yield _estimate_from_size(model, os.path.basename(path), size_bytes), file


def _in_repository(job: Job, model: Model, may_connect: bool) -> Iterator[tuple[Model, _QuantFile]]:
    if job.settings.hf_repo:
        name = wanted_model(job.settings).repo
    elif not (name := hub_files.repository_of(job.settings.model or "")):
        return
    with contextlib.suppress(LlamafitError):  # nor must a hub that does not answer
        repository = Repository(name, hub_files.hub_settings(job.settings, job.environment))
        sizes = repository.known_sizes(may_connect)
        may_read = may_connect and not repository.settings.offline
        for path in hub_files.models(sizes):
            size_bytes = sum(sizes.get(shard, 0) for shard in shard_names(path))
            cached = repository.cached.get(path)
            file = _QuantFile(
                _naming(job, name, path, list(sizes)),
                cached,
                download_bytes=0 if cached else size_bytes,
                open_file=partial(repository.open, path) if may_read or cached else None,
            )
            yield _estimate_from_size(model, path, size_bytes), file


def _naming(job: Job, repo: str, path: str, paths: Sequence[str]) -> Changes:
    """Return the settings that name this file among the repository's `paths`."""
    changes: dict[AnySetting, str | None] = {Settings.model: None}
    if hub_files.is_named_by_tag(path, paths):
        changes |= {Settings.hf_repo: f"{repo}:{hub_files.tag_of(path)}", Settings.hf_file: None}
    else:
        changes |= {Settings.hf_repo: repo, Settings.hf_file: path}
    if any(a.setting is Settings.alias and repo in a.words[-1] for a in job.arguments):
        changes[Settings.alias] = None  # the name that `list` shows has the old quant in it
    return changes
