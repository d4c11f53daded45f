"""`explain -hf REPO` with no quant: plans each of its files, and picks the one to download."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from llamafit.advice.choose_quant import LOW_BITS, WORSE_ANSWERS, choose_quant
from llamafit.advice.largest_models import is_usable, smaller_model_sentence
from llamafit.advice.smaller_quants import is_too_large
from llamafit.errors import AccessError, InputError
from llamafit.launch.confirm import estimate_plan
from llamafit.launch.job import Job
from llamafit.launch.steps import ModelLaunch, build_launch, read_inputs
from llamafit.llamacpp.command import argument_for, words_of
from llamafit.llamacpp.settings import Settings
from llamafit.model import hub_files
from llamafit.model.files import File
from llamafit.model.repository import Repository
from llamafit.model.sources import ModelFiles, open_addons, shipped_draft, wanted_model
from llamafit.options import OPTIONS
from llamafit.planner.plan import Plan


class Quant(NamedTuple):
    tag: str
    path: str
    plan: Plan


class QuantComparison(NamedTuple):
    repo: str
    quants: list[Quant]  # from small to large
    best: Quant | None  # None where none fits
    launch: ModelLaunch  # of the best quant, or else the smallest
    smaller_model: str | None  # a sentence, if even that one is too large

    @property
    def serve_command(self) -> list[str]:
        """The `serve` command for the best quant, with the user's options that apply to it."""
        options = self.launch.job.options
        left_out = {"--json", "--dry-run", "--details", *(o.name for o in OPTIONS if o.pretends)}
        if options.pretend:
            left_out.add("--ram")
        own = [word for group in options.typed if group[0] not in left_out for word in group]
        return ["llamafit", "serve", *words_of(self.launch.job.line_arguments), *own]


def names_no_quant(job: Job) -> bool:
    wanted = wanted_model(job.settings) if job.settings.hf_repo else None
    return wanted is not None and not (wanted.tag or wanted.file)


def compare_quants(job: Job) -> QuantComparison:
    job.require_plannable()
    wanted = wanted_model(job.settings)
    repository = Repository(wanted.repo, hub_files.hub_settings(job.settings, job.environment))
    paths, warnings = repository.all_paths(wanted)
    results = list(_plan_each(job, repository, paths))
    quants = [result for result in results if isinstance(result, Quant)]
    errors = [result for result in results if isinstance(result, InputError)]
    if not quants:
        raise errors[-1]
    quants.sort(key=lambda quant: quant.plan.inputs.model.size_bytes)
    best = _best_quant(quants)
    shown = best or quants[0]
    launch = build_launch(_job_for_quant(job, shown, paths), {}, shown.plan)
    launch = launch.add_warnings(*warnings, *(f"Left out: {error}" for error in errors))
    if best and best.plan.inputs.model.bits_per_weight < LOW_BITS:
        launch = launch.add_warnings(f"{best.tag}: {WORSE_ANSWERS}.")
    smaller_model = None
    if is_too_large(job, shown.plan):
        smaller_model = smaller_model_sentence(job, shown.plan)
    return QuantComparison(wanted.repo, quants, best, launch, smaller_model)


def _plan_each(job: Job, repository: Repository, paths: list[str]) -> Iterator[Quant | InputError]:
    """Yields a plan or an error for each model file in the repository."""
    machine, wants_projector = job.machine(), wanted_model(job.settings).projector
    projectors: dict[str | None, File | None] = {None: None}
    addons = None

    def draft_for(path: str) -> File | None:
        wanted = wanted_model(job.settings)._replace(tag=hub_files.tag_of(path), file=path)
        return shipped_draft(repository, wanted, job.settings)

    for path in hub_files.models(paths):
        projector = hub_files.projector_for(path, paths) if wants_projector else None
        if projector and projector not in projectors:
            projectors[projector] = repository.open(projector)
        try:
            model = repository.open(path)
            addons = addons or open_addons(ModelFiles(model), job.settings, job.environment)
            files = addons._replace(
                model=model,
                projector=addons.projector or projectors[projector],
                draft=addons.draft or draft_for(path),
            )
            yield Quant(
                hub_files.tag_of(path), path, estimate_plan(read_inputs(job, files, machine))
            )
        except AccessError:
            raise
        except InputError as error:
            yield error


def _best_quant(small_to_large: list[Quant]) -> Quant | None:
    """Return the quant that `choose_quant` takes, or else the smallest that runs at all."""
    by_model = {quant.plan.inputs.model: quant for quant in small_to_large}
    if model := choose_quant([list(by_model)], lambda model: by_model[model].plan):
        return by_model[model]
    usable = [quant for quant in small_to_large if is_usable(quant.plan)]
    fitting = [quant for quant in small_to_large if quant.plan.fits]
    return next(iter(usable or fitting), None)


def _job_for_quant(job: Job, quant: Quant, paths: Sequence[str]) -> Job:
    """The job, with arguments that name this quant."""
    wanted = wanted_model(job.settings)
    naming = [argument_for("-hf", f"{wanted.repo}:{quant.tag}")]
    if not hub_files.is_named_by_tag(quant.path, paths):
        naming = [argument_for("-hf", wanted.repo), argument_for("--hf-file", quant.path)]
    return replace(
        job, arguments=[*naming, *(a for a in job.arguments if a.setting is not Settings.hf_repo)]
    )
