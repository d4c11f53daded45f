"""Makes a router of models.ini, for a line that names no model."""

import os
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.launch.named_models import own_preset_path, section_models
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp import router
from llamafit.llamacpp.arguments import given_path, parse_flags
from llamafit.llamacpp.settings import EXPOSING, SECRETS, Settings

KEY_SETTINGS = frozenset((Settings.api_key, Settings.api_key_file))


def use_models_file(job: Job) -> Job:
    """Return the job with models.ini as its preset, if it names no model, folder or other preset.

    A router reads its address, keys and log only from its command line. So those of [*] go there,
    and hold as they do for one model."""
    path, given = own_preset_path(), given_path(job.arguments, Settings.models_preset)
    if not path or job.names_model or job.only_prints or job.is_link or job.why_unplannable():
        return job
    if job.names_router and not (given and os.path.exists(given) and os.path.samefile(given, path)):
        return job
    preset = UserPreset(path, job.build, None, job.environment)
    models = section_models(preset)
    on_line = {argument.setting for argument in job.line_arguments}
    wanted = (EXPOSING | SECRETS) - on_line - {Settings.hf_token}
    for_all = router.settings_for_all(preset.sections, job.build).settings
    added = {row: words for row, words in for_all.items() if words and row in wanted}
    flags = [*added.values()] if given else [*added.values(), ("--models-preset", path)]
    arguments = [*job.arguments, *parse_flags(flags, job.build)]
    guarded = [model.name for model in models if KEY_SETTINGS & model.settings.keys()]
    if Settings.host in added and guarded and KEY_SETTINGS.isdisjoint(a.row for a in arguments):
        raise InputError(
            f"{path} sets `host`, and gives {guarded[0]} an API key of its own. A router ignores "
            "that key, so anyone could use the model. Move the key to [*], or give --api-key."
        )
    return replace(job.with_arguments(arguments), serves_only_sections=bool(models) and not given)
