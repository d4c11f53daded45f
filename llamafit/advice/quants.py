"""`explain -hf REPO` with no quant: plans each of its files, and picks the one to download."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from llamafit.advice.choose_quant import LOW_BITS, WORSE_ANSWERS, choose_quant
from llamafit.advice.largest_models import is_usable, smaller_model_sentence
from llamafit.advice.smaller_quants import is_too_large
from llamafit.errors import AccessError, InputError, OptionError
from llamafit.hardware.machine import Machine
from llamafit.launch.confirm import estimate_plan
from llamafit.launch.embedders import add_embedding_flag
from llamafit.launch.job import Job
from llamafit.launch.steps import ModelLaunch, build_launch, read_inputs
from llamafit.llamacpp.command import argument_for, words_of
from llamafit.llamacpp.settings import Settings
from llamafit.model import hub_files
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


class QuantPlanner:
    """Plans the model files of one repository from their headers, and reads each only once."""

    def __init__(
        self, job: Job, machine: Machine, repository: Repository, paths: Sequence[str]
    ) -> None:
        """`job` names the repository, and `paths` has all of its GGUF files."""
        self.job, self.machine, self.repository, self.paths = job, machine, repository, paths
        self.open = cache(repository.open)
        self.plan = cache(self._plan)
        self._addons: ModelFiles | None = None

    def _plan(self, path: str) -> Quant:
        job, tag, model = self.job, hub_files.tag_of(path), self.open(path)
        wanted = wanted_model(job.settings)._replace(tag=tag, file=path)
        projector = hub_files.projector_for(path, self.paths) if wanted.projector else None
        self._addons = self._addons or open_addons(ModelFiles(model), job.settings, job.environment)
        files = self._addons._replace(
            model=model,
            projector=self._addons.projector or (self.open(projector) if projector else None),
            draft=self._addons.draft or shipped_draft(self.repository, wanted, job.settings),
        )
        inputs = read_inputs(add_embedding_flag(job, model), files, self.machine)
        return Quant(tag, path, estimate_plan(inputs))

    def plan_or_error(self, path: str) -> Quant | InputError:
        """Return the error of a file that cannot be used, and raise one that holds for all."""
        try:
            return self.plan(path)
        except (AccessError, OptionError):
            raise
        except InputError as error:
            return error

    def job_for(self, quant: Quant) -> Job:
        """Return the job, with arguments that name this quant."""
        repo = self.repository.name
        naming = [argument_for("-hf", f"{repo}:{quant.tag}")]
        if not hub_files.is_named_by_tag(quant.path, self.paths):
            naming = [argument_for("-hf", repo), argument_for("--hf-file", quant.path)]
        others = [a for a in self.job.arguments if a.setting is not Settings.hf_repo]
        return replace(self.job, arguments=[*naming, *others])


def serve_command(job: Job) -> list[str]:
    """Return the job as a `serve` command, with those of the user's options that apply to it."""
    options = job.options
    left_out = {"--json", "--dry-run", "--details", *(o.name for o in OPTIONS if o.pretends)}
    if options.pretend:
        left_out.add("--ram")
    own = [word for group in options.typed if group[0] not in left_out for word in group]
    return ["llamafit", "serve", *words_of(job.line_arguments), *own]


def names_no_quant(job: Job) -> bool:
    wanted = wanted_model(job.settings) if job.settings.hf_repo else None
    return wanted is not None and not (wanted.tag or wanted.file)


def compare_quants(job: Job) -> QuantComparison:
    job.require_plannable()
    wanted = wanted_model(job.settings)
    repository = Repository(wanted.repo, hub_files.hub_settings(job.settings, job.environment))
    paths, warnings = repository.all_paths(wanted)
    planner = QuantPlanner(job, job.machine(), repository, paths)
    results = _plan_each(planner)
    quants = [result for result in results if isinstance(result, Quant)]
    errors = [result for result in results if isinstance(result, InputError)]
    if not quants:
        raise errors[-1]
    quants.sort(key=lambda quant: quant.plan.inputs.model.size_bytes)
    best = _best_quant(quants)
    shown = best or quants[0]
    shown_job = add_embedding_flag(planner.job_for(shown), planner.open(shown.path))
    launch = build_launch(shown_job, {}, shown.plan)
    launch = launch.add_warnings(*warnings, *(f"Left out: {error}" for error in errors))
    if best and best.plan.inputs.model.bits_per_weight < LOW_BITS:
        launch = launch.add_warnings(f"{best.tag}: {WORSE_ANSWERS}.")
    smaller_model = None
    if is_too_large(job, shown.plan):
        smaller_model = smaller_model_sentence(job, shown.plan)
    return QuantComparison(wanted.repo, quants, best, launch, smaller_model)


def _plan_each(planner: QuantPlanner) -> list[Quant | InputError]:
    from llamafit.model.remote import side_by_side  # huggingface_hub is slow to import

    first, *others = hub_files.models(planner.paths)
    # The first header has the tokenizer, which the others can then skip.
    return [planner.plan_or_error(first), *side_by_side(planner.plan_or_error, others)]


def _best_quant(small_to_large: list[Quant]) -> Quant | None:
    """Return the quant that `choose_quant` takes, or else the smallest that runs at all."""
    by_model = {quant.plan.inputs.model: quant for quant in small_to_large}
    if model := choose_quant([list(by_model)], lambda model: by_model[model].plan):
        return by_model[model]
    usable = [quant for quant in small_to_large if is_usable(quant.plan)]
    fitting = [quant for quant in small_to_large if quant.plan.fits]
    return next(iter(usable or fitting), None)
