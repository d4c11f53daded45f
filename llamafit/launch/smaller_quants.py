"""What to download instead of a model that is slow, is not fully offloaded, or does not fit.

That is the largest quant that would be fully offloaded: of the files beside the model and in its
repository, or else of the usual quants, by an estimate from the model's size. Where that takes a
very small quant, or none is small enough, it is a smaller model.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llamafit.advice import Warn
from llamafit.errors import LlamafitError
from llamafit.launch.job import Job
from llamafit.llamacpp.settings import AnySetting, Changes, Settings
from llamafit.model import hub_files
from llamafit.model.companions import other_quants
from llamafit.model.files import File, read_local, shard_names
from llamafit.model.quants import USUAL_QUANTS, kind_of_file, requantized
from llamafit.model.repository import Repository
from llamafit.model.shape import Model, read_model
from llamafit.model.sources import wanted_model
from llamafit.options import Options
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.largest_models import (
    LargestModels,
    is_slow,
    is_usable,
    largest_models,
)
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan, largest_accepted

LOW_BITS = 3.2  # below IQ3_XXS, answers get clearly worse
_MOST_OF_SIZE = 0.97  # a file that is hardly smaller is not worth its download
_LEAST_SPEEDUP = 1.15
_OTHER_CAUSES = {Warn.CPU_ONLY_BUILD, Warn.SERVER_IN_THE_WAY, Warn.SERVERS_IN_THE_WAY}
_SAME_PARAMETERS = 0.02  # a quant may add an output layer, or leave out NextN blocks


class OtherQuant(NamedTuple):
    model: Model  # from its header, or estimated from its size
    changes: Changes | None = None  # that name its file; None if no file is known
    download_bytes: int = 0
    open_file: Callable[[], File] | None = None  # to replace the estimate by its header


class SmallerModel(NamedTuple):
    quant: OtherQuant | None = None
    plan: Plan | None = None  # for that quant
    largest: LargestModels | None = None  # if another model would be the better way out


def smaller_model(job: Job, plan: Plan, may_connect: bool) -> SmallerModel:
    """`may_connect`: ask the hub. Otherwise only what it has said before counts."""
    too_large = is_too_large(plan)
    quant, quant_plan, largest = None, None, None
    if _lacks_memory(plan) or not plan.fully_offloaded:
        found = _largest_quant(job, plan, may_connect, least_bits=0 if too_large else LOW_BITS)
        if found and _gains(plan, found[1]):
            quant, quant_plan = found
    if too_large and not (quant_plan and _is_good_enough(quant_plan)):
        largest = largest_models(plan.inputs.machine, plan.inputs.build, Options())
    return SmallerModel(quant, quant_plan, largest)


def _is_good_enough(plan: Plan) -> bool:
    return plan.inputs.model.bits_per_weight >= LOW_BITS and not is_slow(plan)


def is_too_large(plan: Plan) -> bool:
    return _crawls(plan) and not _has_another_cause(plan)


def _lacks_memory(plan: Plan) -> bool:
    return plan.is_refused or bool(plan.paged_bytes)


def _crawls(plan: Plan) -> bool:
    return _lacks_memory(plan) or is_slow(plan)


def _has_another_cause(plan: Plan) -> bool:
    """Whether the build, another program or the user's flags are at fault, and not the model."""
    told = {advice.kind for advice in (*plan.inputs.machine.warnings, *plan.hints)}
    if told & _OTHER_CAUSES:
        return True
    for hint in plan.hints:
        if hint.kind is Warn.BUSY_CARDS and not _crawls(hint.facts["better"]):
            return True
    inputs = plan.inputs
    without_flags = best_plan(PlanInputs(inputs.model, Settings(), inputs.machine, inputs.build))
    return without_flags is not None and not _crawls(without_flags)


def _gains(plan: Plan, other: Plan) -> bool:
    return _lacks_memory(plan) or other.speedup_over(plan) >= _LEAST_SPEEDUP


def _largest_quant(
    job: Job, plan: Plan, may_connect: bool, least_bits: float
) -> tuple[OtherQuant, Plan] | None:
    model = plan.inputs.model
    files = [*_beside(job, model), *_in_repository(job, model, may_connect)]
    usual = [
        OtherQuant(requantized(model, kind))
        for kind in USUAL_QUANTS
        if kind.bits < model.bits_per_weight and kind.name != model.quant
    ]
    goals: list[Callable[[Plan], bool]] = [lambda other: is_usable(other) and other.fully_offloaded]
    if _lacks_memory(plan):
        goals.append(is_usable)
    for goal in goals:
        for quants in (files, usual):
            smaller = [
                quant
                for quant in quants
                if quant.model.size_bytes <= model.size_bytes * _MOST_OF_SIZE
                and quant.model.bits_per_weight >= least_bits
            ]
            if found := _largest_that_meets(goal, smaller, plan):
                return found
    return None


def _largest_that_meets(
    goal: Callable[[Plan], bool], quants: Sequence[OtherQuant], plan: Plan
) -> tuple[OtherQuant, Plan] | None:
    def plan_for(quant: OtherQuant) -> Plan | None:
        return best_plan(replace(plan.inputs, model=quant.model))

    by_size = sorted(quants, key=lambda quant: quant.model.size_bytes)
    while found := largest_accepted(by_size, plan_for, goal):
        quant = found[0]
        if not quant.open_file:
            return found
        # Headers are megabytes long, so only the winner's is read from the hub.
        index = by_size.index(quant)
        by_size[index : index + 1] = _with_header(quant, plan.inputs.model)
    return None


def _with_header(quant: OtherQuant, model: Model) -> list[OtherQuant]:
    """Empty if the file cannot be read, or is of another model."""
    with contextlib.suppress(LlamafitError):  # an unrelated broken file must not fail this plan
        if file := quant.open_file and quant.open_file():
            other = replace(read_model(file.name, file.header), quant=quant.model.quant)
            difference = abs(other.parameters - model.parameters) / model.parameters
            if other.architecture == model.architecture and difference <= _SAME_PARAMETERS:
                return [quant._replace(model=other, open_file=None)]
    return []


def _estimated(model: Model, path: str, size_bytes: int) -> Model:
    return requantized(model, kind_of_file(hub_files.tag_of(path), size_bytes, model))


def _beside(job: Job, model: Model) -> Iterator[OtherQuant]:
    if job.settings.hf_repo or job.settings.model_url:
        return
    for path in other_quants(os.path.expanduser(job.settings.model or "")):
        with contextlib.suppress(OSError):
            size_bytes = sum(map(os.path.getsize, shard_names(path)))
            estimate = _estimated(model, os.path.basename(path), size_bytes)
            yield OtherQuant(estimate, {Settings.model: path}, 0, partial(read_local, path))


def _in_repository(job: Job, model: Model, may_connect: bool) -> Iterator[OtherQuant]:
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
            is_cached = path in repository.cached
            yield OtherQuant(
                _estimated(model, path, size_bytes),
                _naming(job, name, path, list(sizes)),
                download_bytes=0 if is_cached else size_bytes,
                open_file=partial(repository.open, path) if may_read or is_cached else None,
            )


def _naming(job: Job, repo: str, path: str, paths: Sequence[str]) -> Changes:
    changes: dict[AnySetting, str | None] = {Settings.model: None}
    if hub_files.is_named_by_tag(path, paths):
        changes |= {Settings.hf_repo: f"{repo}:{hub_files.tag_of(path)}", Settings.hf_file: None}
    else:
        changes |= {Settings.hf_repo: repo, Settings.hf_file: path}
    if any(a.setting is Settings.alias and repo in a.words[-1] for a in job.arguments):
        changes[Settings.alias] = None  # the name that `list` shows has the old quant in it
    return changes
