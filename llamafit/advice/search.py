"""`llamafit search`: finds repositories on the hub, and the quant of each to take on this machine.

A repository may have thirty files, each with a header of megabytes. Their sizes say which can
suit, so only those that `choose_quant` asks about are read.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llamafit.advice.choose_quant import choose_quant
from llamafit.advice.largest_models import runs_well
from llamafit.advice.quants import Quant, QuantPlanner, serve_command
from llamafit.errors import AllowanceError, InputError, LlamafitError, OptionError, UnreachableError
from llamafit.hardware.machine import Machine
from llamafit.launch.job import Job
from llamafit.llamacpp.settings import Settings
from llamafit.model import hub_files
from llamafit.model.files import shard_names
from llamafit.model.header import TokenizerSpans
from llamafit.model.hub_files import HubModel, HubSettings
from llamafit.model.hub_links import read_link
from llamafit.model.repository import Repository
from llamafit.planner.plan import Plan

_AT_ONCE = 6
_MOST_REPOSITORIES = 24
_ENOUGH_THAT_RUN_WELL = 3
_HUB_FAILURES = (UnreachableError, AllowanceError)  # no other repository would fare better
_MOST_OF_MEMORY = 1.5  # a larger file does not stay in memory, even with a table left on disk


class Match(NamedTuple):
    repo: str
    downloads: int  # in the last 30 days
    quant: Quant | None = None  # the one to take; None if none fits, or there is a problem
    command: Sequence[str] = ()
    least_bytes: int = 0  # of its smallest quant
    problem: LlamafitError | None = None


class SearchResult(NamedTuple):
    words: list[str]
    matches: list[Match]
    further_count: int  # of the repositories that were found and not read
    machine: Machine
    has_flags: bool = False  # that may be why a model does not fit


class _File(NamedTuple):
    path: str
    size_bytes: int
    bits_per_weight: float


def search_hub(
    job: Job, typed: Sequence[str], on_progress: Callable[[str, float], None]
) -> SearchResult:
    """Read the first few repositories, and further ones until a few of them run well."""
    if job.names_model:
        raise InputError("give the words to search for as plain words, with no -m or -hf.")
    settings = hub_files.hub_settings(job.settings, job.environment)
    if settings.offline:
        raise UnreachableError(
            "offline, so the hub cannot be searched. Leave out --offline and HF_HUB_OFFLINE, or "
            "see the models that you have with `llamafit list`."
        )
    from llamafit.model import hub, remote  # huggingface_hub is slow to import

    words = _search_words(typed)
    on_progress("Searching", 0)
    found, machine = hub.search(words, settings), job.machine()
    spans: TokenizerSpans = {}

    def read(each: hub.FoundRepository) -> Match:
        try:
            return _read_repository(job, machine, Match(*each), settings, spans)
        except OptionError:
            raise
        except (InputError, UnreachableError) as error:
            return Match(*each, problem=error)

    matches: list[Match] = []
    for start in range(0, min(len(found), _MOST_REPOSITORIES), _AT_ONCE):
        batch = found[start : start + _AT_ONCE]
        on_progress("Reading headers", start / (start + len(batch)))
        for match in remote.side_by_side(read, batch):
            matches.append(match)
            on_progress("Reading headers", len(matches) / (start + len(batch)))
        plans = [match.quant.plan for match in matches if match.quant]
        failures = [match.problem for match in matches if isinstance(match.problem, _HUB_FAILURES)]
        if failures and not plans:
            raise failures[0]
        if failures or sum(map(runs_well, plans)) >= _ENOUGH_THAT_RUN_WELL:
            break
    has_flags = bool(job.arguments or job.options.users or job.options.gpu_only)
    return SearchResult(words, matches, len(found) - len(matches), machine, has_flags)


def _search_words(typed: Sequence[str]) -> list[str]:
    """Split what was typed. Ollama's qwen3:8b is two words, and a link is its repository."""
    links = (read_link(word) or word for word in typed)
    texts = (link if isinstance(link, str) else link.repo.partition(":")[0] for link in links)
    return [word for text in texts for word in re.findall(r"[^\s:,]+", text) if word != "latest"]


def _read_repository(
    job: Job, machine: Machine, match: Match, settings: HubSettings, spans: TokenizerSpans
) -> Match:
    repository = Repository(match.repo, settings, spans)
    paths, _ = repository.all_paths(HubModel(match.repo))
    sizes = {
        path: sum(repository.sizes.get(part, 0) for part in shard_names(path))
        for path in hub_files.models(paths)
    }
    match = match._replace(least_bytes=min(sizes.values()))
    most_bytes = _memory_bytes(machine) * _MOST_OF_MEMORY
    sizes = {path: size for path, size in sizes.items() if size <= most_bytes}
    if not sizes:
        return match
    own_job = job.change_settings({Settings.hf_repo: match.repo})
    planner = QuantPlanner(own_job, machine, repository, paths)
    if quant := _choose(planner, sizes):
        return match._replace(quant=quant, command=serve_command(planner.job_for(quant)))
    return match


def _memory_bytes(machine: Machine) -> int:
    on_cards = sum(device.free_bytes for device in machine.devices if not device.integrated)
    carved = sum(device.carve_out.free_bytes for device in machine.devices if device.carve_out)
    return machine.ram_bytes + on_cards + carved


def _choose(planner: QuantPlanner, sizes: dict[str, int]) -> Quant | None:
    """Return the quant that `choose_quant` takes, or else the smallest if it stays in memory."""
    usual = hub_files.choose(HubModel(""), sizes)
    first = planner.plan_or_error(usual.model if usual else min(sizes))
    if isinstance(first, InputError):  # one damaged file does not rule out the others
        first = planner.plan(max(sizes, key=sizes.__getitem__))
    model = first.plan.inputs.model
    header_bytes = sizes[first.path] - model.size_bytes
    files = [
        _File(path, size, 8 * (size - header_bytes) / max(model.parameters, 1))
        for path, size in sizes.items()
    ]

    def plan_for(file: _File) -> Plan | None:
        quant = planner.plan_or_error(file.path)
        return quant.plan if isinstance(quant, Quant) else None

    chosen = choose_quant([files], plan_for) or min(files, key=lambda file: file.size_bytes)
    plan = plan_for(chosen)
    return planner.plan(chosen.path) if plan and plan.fits and not plan.paged_bytes else None
