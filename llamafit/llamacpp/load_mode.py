"""Translates --mmap, --no-mmap, --mlock and --direct-io for builds that have only --load-mode."""

from collections.abc import Iterable

from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import BY_FLAG, Settings

_OLD_SETTINGS = (Settings.mmap, Settings.mlock, Settings.direct_io)


def was_dropped(flag: str, build: Capabilities) -> bool:
    return BY_FLAG.get(flag) in _OLD_SETTINGS and build.has("--load-mode") and not build.has(flag)


def load_mode_for(flags: Iterable[str]) -> str:
    """The value of --load-mode that does what these flags did together."""
    given = {BY_FLAG[flag]: BY_FLAG[flag].value_of([flag]) for flag in flags}
    maps = given.get(Settings.mmap)
    if given.get(Settings.mlock):
        return "mlock" if maps is False or given.get(Settings.direct_io) else "mmap+mlock"
    if given.get(Settings.direct_io):
        return "dio"
    return {True: "mmap", False: "none", None: "auto"}[maps]
