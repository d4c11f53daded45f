"""Lets a model be named by a pasted link to the hub, by turning that into -hf."""

import os
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

from llamafit.errors import InputError
from llamafit.llamacpp.arguments import Argument, parse_flags
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.model import hub_files
from llamafit.model.hub_links import MAIN, HubLink, is_download, read_link

_MODEL_SETTINGS = (Settings.model, Settings.model_url, Settings.hf_repo)


def resolve_links(
    arguments: Sequence[Argument], build: Capabilities, environment: Mapping[str, str]
) -> Iterator[Argument]:
    # Beside -mu or -hf, -m names a file to store or to pick, and not the model's source.
    names_model_twice = len({a.setting for a in arguments if a.setting in _MODEL_SETTINGS}) > 1
    settings = [Settings.hf_repo, Settings.hf_repo_draft]
    if not names_model_twice:
        settings += [Settings.model, Settings.model_url]
    for argument in arguments:
        link = _link_in(argument, environment) if argument.setting in settings else None
        if not link:
            yield argument
            continue
        for new in parse_flags(_flags_for(link, argument, environment), build):
            yield new._replace(variable=argument.variable, rewritten=True)


def _link_in(argument: Argument, environment: Mapping[str, str]) -> HubLink | None:
    text = argument.words[-1]
    if os.path.lexists(text):  # a folder may be named hf.co
        return None
    if argument.setting is Settings.model_url and is_download(text):  # the server can fetch that
        return None
    return read_link(text, hub_files.given_endpoints(environment).values())


def _flags_for(
    link: HubLink, argument: Argument, environment: Mapping[str, str]
) -> list[tuple[str, ...]]:
    is_draft = argument.setting is Settings.hf_repo_draft
    if link.revision == MAIN:
        repo_flag, file_flag = ("-hfd", "-md") if is_draft else ("-hf", "--hf-file")
        return [(repo_flag, link.repo), *([(file_flag, link.file)] if link.file else [])]
    if link.file and not is_draft:
        path = quote(f"{link.repo}/resolve/{link.revision}/{link.file}")
        return [("-mu", f"{hub_files.endpoint(environment)}/{path}")]
    raise InputError(
        f"that link is to the revision {link.revision}, and llama-server takes a repository's "
        f"{MAIN} branch. Give the link to one .gguf file of it, or hf.co/{link.repo}."
    )
