"""Lets a section of models.ini, or of the line's own preset, stand for a model and its settings."""

import os
from collections.abc import Mapping, Sequence

from llamafit import storage
from llamafit.errors import InputError
from llamafit.launch import names
from llamafit.launch.preset_checks import check_flags, check_switches, check_values
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp import router
from llamafit.llamacpp.arguments import Argument, given_path
from llamafit.llamacpp.build import Server
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.presets import ALL_MODELS, UNNAMED
from llamafit.llamacpp.router import ListedModel, Words
from llamafit.llamacpp.settings import BY_FLAG, ROUTER_SETTINGS, Settings
from llamafit.options import Options


def models_file() -> str | None:
    """Return where models.ini belongs, whether or not it is there."""
    config = storage.folder("config")
    return str(config / "models.ini") if config else None


def own_preset_path() -> str | None:
    path = models_file()
    return path if path and os.path.exists(path) else None


def section_models(preset: UserPreset, folder: str | None = None) -> list[ListedModel]:
    return router.listed_models([], folder, preset.sections, preset.build)


def find_named_model(
    name: str,
    arguments: Sequence[Argument],
    build: Capabilities,
    server: Server | None,
    environment: Mapping[str, str],
) -> tuple[UserPreset, ListedModel] | None:
    """Return the section of this name. A file of that name comes first, but a folder does not.

    Raise InputError for a name that is found nowhere, where a preset may be the reason."""
    if os.path.isfile(os.path.expanduser(name)):
        return None
    is_plain_name = names.may_be_name(name) and not names.looks_like_path(name)

    # First the router's models that the line names.
    line = [argument for argument in arguments if argument.origin == "line"]
    path, folder = given_path(line, Settings.models_preset), given_path(line, Settings.models_dir)
    if path or folder:
        preset = UserPreset(path, build, server, environment)
        models = section_models(preset, folder)
        if model := _model_named(name, models):
            return preset, model
        if path and is_plain_name:
            preset.require_valid()
            known = ", ".join(model.name for model in models) or "none"
            raise InputError(f"{path} has no section [{name}]. It has: {known}.")

    # Then models.ini.
    if not (path := own_preset_path()):
        return None
    preset = UserPreset(path, build, server, environment)
    if model := _model_named(name, section_models(preset)):
        return preset, model
    if is_plain_name and not names.find(name, environment):
        preset.require_valid()  # its header may be the line that cannot be read
        raise names.unknown_name_error(name, environment, preset.sections)
    return None


def _model_named(name: str, models: Sequence[ListedModel]) -> ListedModel | None:
    def aliases(model: ListedModel) -> list[str]:
        own = model.settings.get(Settings.alias, ())
        return own[1].split(",") if own else []

    wanted = name.casefold()
    for names_of in (lambda model: [model.section, model.name], aliases):
        for model in models:
            if wanted in (each.strip().casefold() for each in names_of(model)):
                return model
    return None


def section_flags(
    preset: UserPreset, model: ListedModel, line: Sequence[Argument], options: Options
) -> tuple[list[Words], Options]:
    """Return the flags and options that the section adds to this line, for one server.

    Raise InputError, with the line's number, for a mistake in the section or in [*]."""
    section = model.section
    preset.require_valid(section, ALL_MODELS, UNNAMED)
    preset.require_headers()
    for header in (section, ALL_MODELS):
        if earlier := preset.file.repeats.get(header):
            raise InputError(
                f"{preset.file.describe(header, '')} replaces the one in line {earlier}. "
                "Rename one, or join them."
            )
    typed = {argument.words[0] for argument in line if argument.words}
    others = [words for words in preset.other_flags(section) if words[0] not in typed]
    flags, options = preset.flags_and_options(model, line, options)
    if not options.force:
        check_switches(preset, section)
        check_values(preset, section, flags)
        check_flags(preset, section, others)
    flags = [words for words in flags if BY_FLAG[words[0]] not in ROUTER_SETTINGS]
    return [*flags, *others], options
