"""The preset that the router and `config` both write: a section for each planned model."""

from collections.abc import Sequence

from llamafit.launch import preset_files
from llamafit.launch.job import Job
from llamafit.server import flags
from llamafit.server.arguments import Argument
from llamafit.server.command import Command
from llamafit.server.preset import ALL_MODELS, Section, render_preset
from llamafit.server.router import ListedModel


def model_section(
    job: Job, model: ListedModel, command: Command, line: Sequence[Argument] = ()
) -> Section:
    arguments = [a for a in command.passed if a not in line and a.key != "alias"]
    section = preset_files.section_of([*arguments, *command.chosen], job.build)
    if model.in_cache and all(argument.key != "model.repo" for argument in arguments):
        # The router gives a cached model one, which would override the path.
        section["hf-repo"] = ""
    if alias := model.settings.get(flags.BY_NAME["--alias"]):
        section["alias"] = alias[1]
    return section | model.other_settings


def preset_text(
    job: Job, sections: dict[str, Section], for_all: Section, comments: Sequence[str]
) -> tuple[str, list[str]]:
    """The preset, and the warnings about it."""
    build = job.build
    written = {ALL_MODELS: for_all} if for_all else {}
    warnings = []
    for name, section, warning in preset_files.named_sections(
        sections, build.router_shortens_tags, build.router_takes_aliases
    ):
        written[name] = section
        warnings += [warning] if warning else []
    return render_preset(written, comments), warnings
