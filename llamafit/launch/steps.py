"""The steps from a job to the launch of one model, in their order."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llamafit import storage
from llamafit.errors import InputError
from llamafit.hardware.machine import Machine
from llamafit.launch.confirm import confirm_plan
from llamafit.launch.embedders import add_embedding_flag
from llamafit.launch.extra_room import leave_extra_room
from llamafit.launch.flags import chosen_arguments
from llamafit.launch.hidden_cards import HiddenCards, cards_to_hide, hide
from llamafit.launch.input_checks import check_inputs
from llamafit.launch.job import Job
from llamafit.launch.last_start import compare_with_last_start
from llamafit.launch.line_warnings import line_warnings
from llamafit.launch.margins import give_up_margin_if_needed
from llamafit.launch.saved_slots import plan_for_saved_slots
from llamafit.launch.setup import reservations_for, setup_of_model
from llamafit.launch.start import Launch, reserve_memory
from llamafit.launch.tuned_flags import apply_tuned_flags
from llamafit.launch.unused_drafts import drafts_in_repository, would_fetch_mtp_file
from llamafit.launch.wording import summary
from llamafit.llamacpp.command import build_command
from llamafit.llamacpp.settings import FilePaths, Settings
from llamafit.model import ollama
from llamafit.model.addons import read_adapter, read_projector
from llamafit.model.companions import best_projector, kind_by_header, likely_companions
from llamafit.model.files import read_parts
from llamafit.model.hub_files import hub_settings
from llamafit.model.shape import Model, read_model
from llamafit.model.sources import ModelFiles, open_files
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.warnings import find_warnings
from llamafit.shell import ShellCommand
from llamafit.turn import Turn
from llamafit.units import format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelLaunch(Launch):
    plan: Plan
    inputs: PlanInputs  # as they were read. The plan's have what probes and `tune` found too


def plan_launch(job: Job, files: ModelFiles | None = None) -> ModelLaunch:
    """Plan one model. Without `files`, one that is not on disk is planned from its remote header.

    1. Read the model, detect the machine, and check the settings. After a failure, leave more room.
    2. Search for the best plan, and have the server confirm its sizes.
    3. Give up the margin, if the user's line would otherwise be slowed down or refused.
    4. Add the flags that `tune` found, if they still fit.
    5. Build the command, its warnings and its reservations.
    6. Compare the plan with that of the model's last start."""
    files = files or _open_files(job)
    job = add_embedding_flag(job, files.model)
    inputs = leave_extra_room(job, read_inputs(job, files))  # step 1
    plan = choose_plan(job, inputs)  # steps 2 to 4
    launch = build_launch(job, files.paths, plan, inputs)  # step 5
    launch = launch.add_warnings(*_unused_projector(job.settings, files))
    launch = replace(launch, setup=setup_of_model(job, plan))
    return compare_with_last_start(launch, plan.inputs.machine)  # step 6


def plan_and_reserve(job: Job) -> ModelLaunch:
    """For `serve`: download, plan, and reserve memory under this PID, which the server keeps."""
    job, files = fetch_files(job)
    if job.options.dry_run:
        return plan_launch(job, files)
    with storage.launch_lock():
        launch = plan_launch(job, files)
        if launch.may_start:
            reserve_memory(launch, os.getpid())
    return launch


def fetch_files(job: Job) -> tuple[Job, ModelFiles]:
    """Open the model's files, and download those that are missing unless it would be refused.

    The job comes back without its probe then, so that planning it gives that same refusal."""
    files = _open_files(job)
    job = add_embedding_flag(job, files.model)
    if not files.missing or job.options.dry_run:
        return job, files
    if not plan_launch(job.without_probe(), files).may_start:
        log.debug("download: skipped, since the model would not fit")
        return job.without_probe(), files
    from llamafit.model.download import download  # huggingface_hub is slow to import

    download(files.missing, hub_settings(job.settings, job.environment), job.options.quiet)
    if job.settings.hf_repo and not job.settings.drafts:
        drafts_in_repository(job, may_connect=True)  # for the offers, which later ask no hub
    return job, _open_files(job)


def _open_files(job: Job) -> ModelFiles:
    job.require_plannable()
    return open_files(job.settings, job.environment)


def read_inputs(job: Job, files: ModelFiles, machine: Machine | None = None) -> PlanInputs:
    """Step 1. `machine` defaults to the job's own."""
    settings, (model, projector, draft, adapters) = job.settings, files
    inputs = PlanInputs(
        model=read_model(model.name, model.header, settings.override_kv),
        path=model.path,
        projector=projector and read_projector(projector.name, projector.header, projector.path),
        draft=draft and read_model(draft.name, draft.header),
        draft_path=draft and draft.path,
        loras=tuple(part for file in adapters for part in read_adapter(file.name, file.header)),
        settings=settings,
        machine=machine or job.machine(),  # after the files, so that their errors come first
        build=job.build,
        turn=job.options.turn or Turn(),
        turn_is_given=job.options.turn is not None,
        users=job.options.users,
        allows_mtp=not would_fetch_mtp_file(job, files),
    )
    if settings.tensor_split and not any(settings.tensor_split[: len(inputs.machine.devices)]):
        # Its shares are all for GPUs that are not there, and the server runs all the same.
        inputs = inputs.change_settings({Settings.tensor_split: None})
    _log_model(inputs.model)
    check_inputs(inputs, job.options.force)
    if ollama.is_blob(model.path or "") and not job.options.force:
        ollama.check_loadable("this model", model.header)
    return inputs


def choose_plan(job: Job, inputs: PlanInputs, use_tuned_flags: bool = True) -> Plan:
    """Steps 2 to 4."""

    def confirm_with_margins(inputs: PlanInputs) -> Plan:
        return give_up_margin_if_needed(job, inputs, confirm_plan(job, inputs))

    plan = plan_for_saved_slots(inputs, confirm_with_margins)
    if use_tuned_flags:
        plan = apply_tuned_flags(job, plan)
    log.debug(
        "plan: %s, %s",
        "fits" if plan.fits else "does not fit",
        "measured by the probe" if plan.measured else "estimated from the header",
    )
    return plan


def build_launch(
    job: Job,
    paths: FilePaths,
    plan: Plan,
    inputs: PlanInputs | None = None,
    no_room: Sequence[str] = (),
) -> ModelLaunch:
    """Step 5. `no_room` has the cards to hide, and defaults to this plan's.

    A router's models share one environment, so each is given the cards that any of them hides."""
    warnings = [*find_warnings(plan), *line_warnings(job)]
    hidden = HiddenCards()
    if no_room := no_room or cards_to_hide(plan):
        warnings.append(_full_cards_warning(no_room, job.may_hide_cards))
        if job.may_hide_cards:
            hidden = hide(no_room, plan.inputs.machine, job.environment)
    if ollama.is_blob(paths.get(Settings.model, "")):
        warnings.append(
            "The template, system prompt and parameters of Ollama's Modelfile do not carry over. "
            "`ollama show --modelfile` lists them; give those you need as flags, such as --temp."
        )
    given, chosen = hidden.renamed(job.arguments), hidden.renamed(chosen_arguments(plan))
    command = build_command(job.found.program, job.build, given, chosen, paths)
    return ModelLaunch(
        job=job,
        command=replace(command, variables=hidden.variables),
        warnings=warnings,
        may_start=not plan.is_refused or job.options.force,
        summary=summary(plan),
        reservations=reservations_for(plan),
        plan=plan,
        inputs=inputs or plan.inputs,
    )


def _full_cards_warning(names: Sequence[str], are_hidden: bool) -> str:
    cause = (
        f"With -v or -lv 4 the server opens every card, and there is no room on {', '.join(names)}."
    )
    if are_hidden:
        return (
            f"{cause} That is hidden from it, so its log and its command number the other cards "
            "anew."
        )
    return f"{cause} Give -lv 3, or start it with `llamafit serve`, which hides such a card."


def _unused_projector(settings: Settings, files: ModelFiles) -> Iterator[str]:
    """Warn if a projector is in the model's folder but is not used."""
    if files.projector or not settings.mmproj_auto or not files.model.path:
        return
    nearby = (path for path in likely_companions(files.model.path) if "mmproj" in path.lower())
    if path := best_projector(filter(_is_projector, nearby)):
        yield (
            "The model will take only text, though its projector lies beside it. To load that, "
            f"add {ShellCommand(['--mmproj', path]).line()}; or add --no-mmproj to hide this."
        )


def _is_projector(path: str) -> bool:
    try:
        return kind_by_header(read_parts(path)) == "projector"
    except InputError:  # an unrelated broken file must not fail this plan
        return False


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
