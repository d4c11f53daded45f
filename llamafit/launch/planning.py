"""Turns a job into a plan and a command, and downloads the model's files when they are needed."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llamafit.advice import Advice, Warn
from llamafit.errors import InputError
from llamafit.hardware.machine import Machine
from llamafit.launch.flags import chosen_arguments
from llamafit.launch.hidden_cards import HiddenCards, cards_to_hide, hide
from llamafit.launch.hints import add_hints
from llamafit.launch.input_checks import check_inputs
from llamafit.launch.job import Job
from llamafit.launch.line_warnings import line_warnings
from llamafit.launch.probing import probed_plan
from llamafit.launch.tuned_flags import apply_tuned_flags
from llamafit.launch.unused_drafts import drafts_in_repository, would_fetch_mtp_file
from llamafit.llamacpp.command import Command, build_command
from llamafit.llamacpp.settings import FilePaths, Settings
from llamafit.model import ollama
from llamafit.model.addons import read_adapter, read_projector
from llamafit.model.companions import best_projector, kind_by_header, likely_companions
from llamafit.model.files import read_parts
from llamafit.model.hub_files import hub_settings
from llamafit.model.shape import Model, read_model
from llamafit.model.sources import ModelFiles, open_files
from llamafit.planner.decisions import solve
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.tight_lines import Solve, plan_line
from llamafit.planner.warnings import warnings
from llamafit.shell import ShellCommand
from llamafit.turn import Turn
from llamafit.units import format_size

log = logging.getLogger(__name__)


class PlannedLaunch(NamedTuple):
    plan: Plan
    command: Command
    warnings: list[Advice]

    def may_start(self, job: Job) -> bool:
        return not self.plan.is_refused or job.options.force


def plan_job(job: Job) -> PlannedLaunch:
    """Plans without downloading. A model that is not on disk is planned from its remote header."""
    job.require_plannable()
    return plan_launch(job, open_files(job.settings, job.environment))


def plan_launch(job: Job, files: ModelFiles, machine: Machine | None = None) -> PlannedLaunch:
    """Plans one model. `machine` defaults to the job's own.

    1. Read the model, detect the machine, and check the settings.
    2. Search for the best plan, and confirm it with the probe if possible.
    3. Apply the flags that `tune` found, if they still fit.
    4. Add hints about what limits the plan, unless `machine` was given.
    5. Build the command and the warnings."""
    inputs = plan_inputs(job, files, machine)
    plan = untuned_plan(job, files, inputs)
    plan = apply_tuned_flags(job, files, plan)
    log.debug(
        "plan: %s, %s",
        "fits" if plan.fits else "does not fit",
        "measured by the probe" if plan.measured else "estimated from the header",
    )
    if not machine:
        plan = add_hints(job, plan)
    planned = build_launch(job, files.paths, plan)
    planned.warnings.extend(_unused_projector(job.settings, files))
    return planned


def untuned_plan(job: Job, files: ModelFiles, inputs: PlanInputs) -> Plan:
    return _plan_line(job, inputs, partial(probed_plan, job, files))


def _plan_line(job: Job, inputs: PlanInputs, solver: Solve) -> Plan:
    return plan_line(inputs, solver, job.options.margin is not None, job.is_link)


def plan_inputs(job: Job, files: ModelFiles, machine: Machine | None = None) -> PlanInputs:
    settings, (model, projector, draft, adapters) = job.settings, files
    image_limits = settings.image_max_tokens, settings.mtmd_batch_max_tokens
    inputs = PlanInputs(
        model=read_model(model.name, model.header, settings.override_kv),
        projector=projector and read_projector(projector.name, projector.header, *image_limits),
        draft=draft and read_model(draft.name, draft.header),
        loras=tuple(part for file in adapters for part in read_adapter(file.name, file.header)),
        settings=settings,
        machine=machine or job.machine(),  # after the files, so that their errors come first
        build=job.build,
        turn=job.options.turn or Turn(),
        turn_is_given=job.options.turn is not None,
        users=job.options.users,
        may_choose_mtp=not would_fetch_mtp_file(job, files),
    )
    if settings.tensor_split and not any(settings.tensor_split[: len(inputs.machine.devices)]):
        # Its shares are all for GPUs that are not there, and the server runs all the same.
        inputs = inputs.change_settings({Settings.tensor_split: None})
    _log_model(inputs.model)
    check_inputs(inputs, job.options.force)
    return inputs


def _log_model(model: Model) -> None:
    log.debug(
        "model: %s, %s, %s, %d layers, %d experts, trained on %d tokens",
        model.name,
        model.architecture,
        format_size(model.size_bytes),
        model.layer_count,
        model.experts,
        model.trained_context,
    )


def build_launch(
    job: Job, paths: FilePaths, plan: Plan, no_room: Sequence[str] = ()
) -> PlannedLaunch:
    """`no_room` has the cards to hide, and defaults to this plan's.

    A router's models share one environment, so each is given the cards that any of them hides."""
    found = [*warnings(plan), *line_warnings(job)]
    no_room = no_room or cards_to_hide(plan)
    hidden = HiddenCards()
    if no_room and job.may_hide_cards:
        hidden = hide(no_room, plan.inputs.machine, job.environment)
        found.append(Advice(Warn.CARDS_HIDDEN, names=no_room))
    elif no_room:
        found.append(Advice(Warn.LOG_OPENS_FULL_CARD, names=no_room))
    if ollama.is_blob(paths.get(Settings.model, "")):
        found.append(Advice(Warn.MODELFILE_IGNORED))
    given, chosen = hidden.renamed(job.arguments), hidden.renamed(chosen_arguments(plan))
    command = build_command(job.found.program, job.build, given, chosen, paths)
    return PlannedLaunch(plan, replace(command, variables=hidden.variables), found)


def _unused_projector(settings: Settings, files: ModelFiles) -> Iterator[Advice]:
    """A warning if a projector is in the model's folder but is not used."""
    if files.projector or not settings.mmproj_auto or not files.model.path:
        return
    nearby = (path for path in likely_companions(files.model.path) if "mmproj" in path.lower())
    if path := best_projector(filter(_is_projector, nearby)):
        yield Advice(Warn.UNUSED_PROJECTOR, flag=ShellCommand(["--mmproj", path]).line())


def _is_projector(path: str) -> bool:
    try:
        return kind_by_header(read_parts(path)) == "projector"
    except InputError:  # an unrelated broken file must not fail this plan
        return False


def fetch(job: Job) -> ModelFiles | PlannedLaunch:
    """The model's files, downloaded if needed. If the model would not fit, returns its plan."""
    job.require_plannable()
    files = open_files(job.settings, job.environment)
    if not files.missing or job.options.dry_run:
        return files
    plan = _plan_line(job, plan_inputs(job, files), solve)
    if plan.is_refused and not job.options.force:
        log.debug("download: skipped, since the model would not fit")
        return build_launch(job, files.paths, add_hints(job, plan))
    from llamafit.model import hub  # slow to import

    settings = hub_settings(job.settings, job.environment)
    hub.check_disk(files.missing, settings)
    hub.download(files.missing, settings, job.options.quiet)
    if job.settings.hf_repo and not job.settings.drafts:
        drafts_in_repository(job, may_connect=True)  # for the offers, which later ask no hub
    return open_files(job.settings, job.environment)
