"""Writes several models' commands as one preset, for the router and for `config`.

Also manages the files that go with it: saved presets, links to awkward paths and an empty cache.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from llamafit import storage
from llamafit.errors import CannotPlanError, InputError
from llamafit.launch.job import Job
from llamafit.llamacpp import presets
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.command import Command
from llamafit.llamacpp.presets import ALL_MODELS, Section, render_preset
from llamafit.llamacpp.router import ListedModel, as_setting
from llamafit.llamacpp.settings import Settings
from llamafit.model.files import link_as_shards, shard_names
from llamafit.text import without_credentials

FILE_SETTINGS = (Settings.model, Settings.mmproj, Settings.model_draft)
URL_SETTINGS = (Settings.model_url, Settings.mmproj_url)
_KEPT_PRESETS = 256


def preset_text(
    job: Job,
    sections: dict[str, Section],
    for_all: Section,
    comments: Sequence[str],
    in_folder: Collection[str] = (),
) -> tuple[str, list[str]]:
    """The preset's text, and a warning for each model that had to be renamed.

    `in_folder` has the names that the router lists by itself."""
    written = {ALL_MODELS: for_all} if for_all else {}
    warnings = []
    for name, section, warning in _named_sections(sections, job.build, in_folder):
        written[name] = section
        warnings += [warning] if warning else []
    return render_preset(written, comments), warnings


def _named_sections(
    sections: dict[str, Section], build: Capabilities, in_folder: Collection[str]
) -> Iterator[tuple[str, Section, str | None]]:
    """Yields each section with a valid header name, and a warning if the model was renamed."""
    valid = [name for name in sections if is_valid_header(name, build)]
    taken = {*valid, *(name for name in in_folder if is_valid_header(name, build))}
    for name, section in sections.items():
        if name in valid:
            yield name, section, None
            continue
        header = presets.section_name(name, taken)
        taken.add(header)
        listed = presets.shorten_tag(header) if build.router_shortens_tags else header
        if name in in_folder:  # an alias that is also a model's name would stop the router
            warning = f"A preset cannot hold the name {name}, so ask for {listed} to get its plan."
            yield header, section, warning
            continue
        has_alias = build.router_takes_aliases and presets.can_hold(name) and "," not in name
        if has_alias:
            section = section | {"alias": ",".join(filter(None, [section.get("alias"), name]))}
        warning = f"A preset cannot hold the name {name}, so the router lists it as {listed}."
        if has_alias:
            warning += " Requests may use either."
        yield header, section, warning


def is_valid_header(name: str, build: Capabilities) -> bool:
    if build.router_shortens_tags and presets.shorten_tag(name) != name:
        return False
    return presets.section_name(name, ()) == name


def model_section(
    job: Job, model: ListedModel, command: Command, line: Sequence[Argument] = ()
) -> Section:
    """The preset section for a model's command, without the arguments on the router's `line`."""
    arguments = [a for a in command.passed if a not in line and a.setting is not Settings.alias]
    section = section_of([*arguments, *command.chosen], job.build)
    if model.in_cache and all(argument.setting is not Settings.hf_repo for argument in arguments):
        # Clear the hf-repo that the router gives a cached model, or it would override the path.
        section["hf-repo"] = ""
    if alias := model.settings.get(Settings.alias):
        section["alias"] = alias[1]
    return section | model.other_settings


def section_of(arguments: Iterable[Argument], build: Capabilities) -> Section:
    """The arguments as preset keys, without secrets. Raises InputError for an unwritable value."""
    section: Section = {}
    keys: dict[object, str] = {}  # the router keeps one value per flag, across its spellings
    for argument in arguments:
        if argument.setting is Settings.mcp_servers_json:
            raise CannotPlanError(
                "a section's `mcp-servers-json` may hold tokens, which llamafit writes to no file. "
                "Give --mcp-servers-json on the line."
            )
        if not argument.words or argument.is_secret:
            continue
        key, value = as_setting(argument.words, build)
        if argument.setting in FILE_SETTINGS and os.path.isfile(value):
            value = writable_path(value)
        _check_value(argument, key, value)
        if earlier_key := keys.get(argument.row or key):
            earlier = section.pop(earlier_key)
            if argument.repeats and not (value.isdigit() or value == "true"):
                value = f"{earlier},{value}"
        keys[argument.row or key], section[key] = key, value
    return section


def _check_value(argument: Argument, key: str, value: str) -> None:
    if argument.setting in URL_SETTINGS and value != without_credentials(value):
        raise CannotPlanError(
            f"a section's `{key}` has a password or a query, which llamafit writes to no file. "
            "Download the file, and name it by its path."
        )
    if len(argument.words) > 2:
        raise InputError(f"{argument.words[0]} takes two values, and a preset holds only one.")
    if not presets.can_hold(value):
        raise InputError(
            f"a preset cannot hold the value of {argument.words[0]}: it has `;`, `#`, "
            "a line break or outer spaces. Change it, or put it in a file."
        )


def writable_path(path: str, can_hold: Callable[[str], bool] = presets.can_hold) -> str:
    """An absolute path that a config can hold: the file's own, or that of a symlink to it."""
    path = os.path.abspath(path)
    if can_hold(path):
        return path
    with contextlib.suppress(OSError):
        if can_hold(link := link_as_shards(shard_names(path))):
            return link
    raise InputError(
        f"a config cannot hold the path {path}, and no link to it could be made. "
        "Rename it, to have no `;`, `#` or line break."
    )


def save_preset(text: str) -> str:
    """Saves the text and returns its path. The name is a hash, so two routers cannot collide."""
    data = text.encode(sys.getfilesystemencoding(), "surrogateescape")
    name = f"{storage.digest(text)[:16]}.ini"
    with _no_plan_without_room():
        folder = storage.state_subfolder("presets")
        try:
            storage.replace_file(folder / name, data)
        except OSError:
            folder = Path(tempfile.mkdtemp(prefix="llamafit-presets-"))
            storage.replace_file(folder / name, data)
    with contextlib.suppress(OSError):
        for old in sorted(folder.glob("*.ini"), key=os.path.getmtime)[:-_KEPT_PRESETS]:
            old.unlink()
    return str(folder / name)


def empty_cache() -> str:
    """An empty folder to use as the router's cache, so that it lists only the preset's models."""
    with _no_plan_without_room():
        return str(storage.state_subfolder("router-cache"))


@contextlib.contextmanager
def _no_plan_without_room() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise CannotPlanError(
            "there is no room for the router's preset in the state folder or the temporary one. "
            "Make room, or set XDG_STATE_HOME to another folder"
        ) from None
