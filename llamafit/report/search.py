"""`llamafit search`: each repository with the quant to take, and the command that serves it."""

from rich.text import Text

from llamafit.advice.choose_quant import LOW_BITS, WORSE_ANSWERS
from llamafit.advice.largest_models import is_slow
from llamafit.advice.quants import Quant
from llamafit.advice.search import Match, SearchResult
from llamafit.hardware.chips import short_name
from llamafit.hardware.machine import Machine
from llamafit.launch.wording import context_and_speed, where
from llamafit.report.as_json import JsonObject, speed_object
from llamafit.report.page import CAUTION, HEADING, QUIET, Page, styled
from llamafit.shell import ShellCommand
from llamafit.text import and_list, plural
from llamafit.units import format_size


def show_search(page: Page, result: SearchResult) -> None:
    text = " ".join(result.words)
    if not result.matches:
        named = f" has {text} in its name. Try fewer or shorter words" if text else " was found"
        page.prose(f"No GGUF repository{named}.", 0, HEADING)
        return
    title = f"GGUF models for {text}, the most downloaded first" if text else "Trending GGUF models"
    page.prose(title, 0, HEADING)
    page.prose(f"For {_machine_in_words(result.machine)}.", 0, QUIET)
    for match in result.matches:
        if match.quant:
            _show_match(page, match, match.quant)
    others = [match for match in result.matches if not match.quant]
    if others:
        page.heading("Left out")
    for match in others:
        page.prose(_why_not(match, result.has_flags), style=QUIET)
    page.line()
    if len(others) == len(result.matches):
        page.prose("None of these runs here. `llamafit explain` shows the sizes that do.", 0)
    if result.further_count:
        page.prose("There are more. Add words to narrow the search, such as a size: 8b.", 0, QUIET)
    if len(others) < len(result.matches):
        page.prose("Paste a line to download and start that model. Speeds are estimates.", 0, QUIET)
    page.warnings(result.machine.warnings)


def _show_match(page: Page, match: Match, quant: Quant) -> None:
    plan, model = quant.plan, quant.plan.inputs.model
    downloads = f"  {plural(match.downloads, 'download')} a month" if match.downloads else ""
    page.line()
    page.line(Text.assemble(styled(match.repo, HEADING), styled(downloads, QUIET)))
    kind = "" if plan.config.generates else ", not for chat"
    size = format_size(model.size_bytes)
    figures = context_and_speed(plan, f"{plan.conversation_tokens:,}")
    page.prose(f"{quant.tag}, {size}, {where(plan).label}{kind}: {figures}")
    if model.bits_per_weight < LOW_BITS:
        page.prose(f"{WORSE_ANSWERS}.", style=CAUTION)
    if is_slow(plan):
        page.prose("That is slower than most people read.", style=CAUTION)
    page.command(ShellCommand(list(match.command)))


def _machine_in_words(machine: Machine) -> str:
    gpus = []
    for device in machine.devices:
        name = short_name(device.description) or f"a {device.backend} GPU"
        gpus.append(
            name if device.integrated else f"{name} ({format_size(device.free_bytes)} free)"
        )
    ram = f"{format_size(machine.ram_total_bytes)} of RAM"
    return and_list([*(gpus or ["no GPU"]), f"{ram} ({format_size(machine.ram_bytes)} available)"])


def _why_not(match: Match, has_flags: bool) -> str:
    if not match.problem:
        flags = " with these flags" if has_flags else ""
        size = format_size(match.least_bytes)
        return f"{match.repo} does not fit{flags}. Its smallest quant is {size}."
    problem = str(match.problem)
    return problem if problem.startswith(match.repo) else f"{match.repo}: {problem}"


def search_object(result: SearchResult) -> JsonObject:
    return {
        "models": [_match_object(match, result.has_flags) for match in result.matches],
        "warnings": list(result.machine.warnings),
    }


def _match_object(match: Match, has_flags: bool) -> JsonObject:
    quant = match.quant
    plan = quant.plan if quant else None
    return {
        "repo": match.repo,
        "downloads": match.downloads,
        "fits": quant is not None,
        "quant": quant.tag if quant else None,
        "file": quant.path if quant else None,
        "bytes": plan.inputs.model.size_bytes if plan else None,
        "context": plan.context if plan else 0,
        "conversation_context": plan.conversation_tokens if plan else 0,
        "spilled": plan.ram_weight_bytes if plan else 0,
        "speed": speed_object(plan) if plan else None,
        "argv": list(match.command) if quant else None,
        "refusal": None if quant else _why_not(match, has_flags),
    }
