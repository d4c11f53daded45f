"""`explain -hf REPO` with no quant: plans each of its files, and picks the one to download."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from llamafit.advice import Advice, Warn
from llamafit.errors import AccessError, InputError
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, build_launch, plan_inputs
from llamafit.llamacpp.command import argument_for, words_of
from llamafit.llamacpp.settings import Settings
from llamafit.model import hub_files
from llamafit.model.files import File
from llamafit.model.repository import Repository
from llamafit.model.sources import ModelFiles, open_addons, shipped_draft, wanted_model
from llamafit.options import OPTIONS
from llamafit.planner.choices import minimum_context
from llamafit.planner.confirm import unconfirmed
from llamafit.planner.plan import Plan

_LOSSLESS_BITS = 9  # above 8 bits plus scales, a larger file is only slower
_MAX_BITS_IN_RAM = 5.2  # the most bits per weight that pay off when weights are in RAM


class Quant(NamedTuple):
    tag: str
    path: str
    plan: Plan


class QuantComparison(NamedTuple):
    repo: str
    quants: list[Quant]  # from small to large
    best: Quant | None  # None where none fits
    job: Job  # for the best quant, or else the smallest
    planned: PlannedLaunch

    @property
    def serve_command(self) -> list[str]:
        """The `serve` command for this quant, with those of the user's options that apply to it."""
        options = self.job.options
        left_out = {"--json", "--dry-run", "--details", *(o.name for o in OPTIONS if o.pretends)}
        if options.pretend:
            left_out.add("--ram")
        own = [word for group in options.typed if group[0] not in left_out for word in group]
        return ["llamafit", "serve", *words_of(self.job.line_arguments), *own]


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
    chosen = best(quants)
    shown = chosen or quants[0]
    job = _job_for_quant(job, shown, paths)
    planned = build_launch(job, {}, shown.plan)
    planned.warnings.extend(
        [*warnings, *(Advice(Warn.QUANT_LEFT_OUT, error=str(error)) for error in errors)]
    )
    return QuantComparison(wanted.repo, quants, chosen, job, planned)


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
            yield Quant(hub_files.tag_of(path), path, unconfirmed(plan_inputs(job, files, machine)))
        except AccessError:
            raise
        except InputError as error:
            yield error


def best(quants: list[Quant]) -> Quant | None:
    """The quant to recommend: the largest that is fully offloaded, up to about 8 bits.

    Failing that, a medium one that is not paged from disk, or else the smallest that fits."""
    fitting = sorted(
        (q for q in quants if q.plan.fits), key=lambda q: q.plan.inputs.model.size_bytes
    )
    usable = [
        quant
        for quant in fitting
        if not quant.plan.paged_bytes
        and quant.plan.candidate.context
        >= (quant.plan.inputs.settings.ctx_size or minimum_context(quant.plan.inputs))
    ]
    on_gpus = [q for q in usable if q.plan.gpu_layers and q.plan.fully_offloaded]
    for group, max_bits in ((on_gpus, _LOSSLESS_BITS), (usable, _MAX_BITS_IN_RAM)):
        if worthwhile := [q for q in group if q.plan.inputs.model.bits_per_weight <= max_bits]:
            return worthwhile[-1]
    return next(iter(on_gpus or usable or fitting), None)


def _job_for_quant(job: Job, quant: Quant, paths: Sequence[str]) -> Job:
    """The job, with arguments that name this quant."""
    wanted = wanted_model(job.settings)
    naming = [argument_for("-hf", f"{wanted.repo}:{quant.tag}")]
    if not hub_files.is_named_by_tag(quant.path, paths):
        naming = [argument_for("-hf", wanted.repo), argument_for("--hf-file", quant.path)]
    return replace(
        job, arguments=[*naming, *(a for a in job.arguments if a.setting is not Settings.hf_repo)]
    )
