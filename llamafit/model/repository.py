"""Resolves `-hf` to files, from the local cache if possible and otherwise from the hub."""

import contextlib
import json
import os
from collections.abc import Collection
from functools import cached_property

from llamafit import storage
from llamafit.errors import InputError, UnreachableError
from llamafit.model import hub_files
from llamafit.model.files import Download, File, LocalFile, read_local, read_parts, shard_names
from llamafit.model.header import Source, TokenizerSpans
from llamafit.model.hub_files import ChosenFiles, HubModel, HubSettings


class Repository:
    """A repository on the hub. Imports the hub's client, which takes 0.3 s, only when needed."""

    def __init__(
        self, name: str, settings: HubSettings, spans: TokenizerSpans | None = None
    ) -> None:
        """Repositories that share `spans` download a tokenizer that they share only once."""
        self.name, self.settings = name, settings
        self._parts = hub_files.cached_files(name, settings.cache)
        self.cached = {  # the server finds shards by name, so they have to be in one snapshot
            path: local
            for path, local in self._parts.items()
            if all(map(os.path.isfile, shard_names(local)))
        }
        self._spans = {} if spans is None else spans

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of every available GGUF."""
        if self.settings.offline:
            return self._cached_sizes()
        from llamafit.model import hub

        sizes = hub.list_files(self.name, self.settings)
        storage.write_cache(json.dumps(sizes), "sizes", self.name)
        return sizes

    def _cached_listing(self) -> dict[str, int] | None:
        """The sizes that the hub listed last time, or None if it was never asked."""
        text = storage.read_cache("sizes", self.name)
        return json.loads(text) if text else None

    def known_sizes(self, may_connect: bool) -> dict[str, int]:
        """Like `sizes`, but asks the hub only if it may and has never been asked."""
        if (listing := self._cached_listing()) is not None:
            return listing
        if may_connect:
            with contextlib.suppress(UnreachableError):
                return self.sizes
        return self._cached_sizes()

    def _cached_sizes(self) -> dict[str, int]:
        return {path: os.path.getsize(local) for path, local in self.cached.items()}

    def choose(self, wanted: HubModel) -> ChosenFiles:
        # The cached listing shows whether the hub has a better match, or a projector, to download.
        listing = self._cached_listing()
        if listing is not None:
            choice = hub_files.choose(wanted, listing)
        else:
            default = wanted._replace(tag=wanted.tag or hub_files.DEFAULT_TAGS[0])
            choice = hub_files.choose(default, self.cached)
        if choice and all(path in self.cached for path in choice.paths):
            return choice
        try:
            choice = hub_files.choose(wanted, self.sizes)
        except UnreachableError:
            if not (choice := hub_files.choose(wanted, self.cached)):
                raise
        if not choice:
            raise InputError(self._not_found_message(wanted))
        return choice

    def choose_draft(self, wanted: HubModel, kinds: Collection[str]) -> str | None:
        """The repository's draft file for one of these --spec-type values, or None."""
        listing = self._cached_listing()
        found = hub_files.choose_draft(wanted, kinds, self.cached if listing is None else listing)
        if found in self.cached or (listing is not None and not found):
            return found
        try:
            return hub_files.choose_draft(wanted, kinds, self.sizes)
        except UnreachableError:
            return hub_files.choose_draft(wanted, kinds, self.cached)

    def known_drafts(self, wanted: HubModel, kinds: Collection[str]) -> list[str]:
        """The draft file for each of these --spec-type values, as far as the cache tells."""
        listing = self._cached_listing()
        paths = self.cached if listing is None else listing
        found = (hub_files.choose_draft(wanted, [kind], paths) for kind in kinds)
        return [path for path in found if path]

    def all_paths(self, wanted: HubModel) -> tuple[list[str], list[str]]:
        """Every GGUF, with a warning if the hub is unreachable and only cached files are listed."""
        try:
            paths, warnings = list(self.sizes), []
        except UnreachableError as error:
            if not hub_files.models(self.cached):
                raise
            paths, warnings = list(self.cached), [f"Only cached files are listed: {error}"]
        if not hub_files.models(paths):
            raise InputError(self._not_found_message(wanted))
        return paths, warnings

    def _not_found_message(self, wanted: HubModel) -> str:
        paths = hub_files.models(self.sizes)
        names = paths if wanted.file else dict.fromkeys(map(hub_files.tag_of, paths))
        what = f"file {wanted.file}" if wanted.file else f"quant {wanted.tag}"
        has = f"has no {what}. It has: {', '.join(names)}." if paths else "has no GGUF model."
        if self.settings.offline:
            return f"offline, and the cache of {self.name} {has} Go online to download it."
        return f"{self.name} {has}" + ("" if paths else " Look for a repository ending in -GGUF.")

    def open(self, path: str) -> File:
        if local := self.cached.get(path):
            return read_local(local)
        from llamafit.model import hub

        if absent := [part for part in shard_names(path) if part not in self.sizes]:
            raise InputError(f"{self.name} lacks the shard {absent[0]}. Take another quant.")
        missing: list[Download] = []
        with contextlib.ExitStack() as stack:

            def open_part(part: str) -> Source:
                if local := self._parts.get(part):
                    return LocalFile(local)
                missing.append(Download(self.name, part))
                remote = hub.open_file(self.name, part, self.settings)
                return stack.enter_context(contextlib.closing(remote))

            header = read_parts(path, open_part, self._spans)
        return File(f"{self.name}/{path}", header, None, tuple(missing))
