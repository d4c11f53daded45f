"""Finds the shared libraries of a build, which can be replaced while its program stays the same."""

import os
import re
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

_LIBRARY = re.compile(
    r"(lib)?(llama|ggml|mtmd).*\.(so(\.\d+)*|dylib|dll)|.*\.metal(lib)?", re.IGNORECASE
)
# Debian has its libraries in llama/, and the backends in ggml/backends0/.
_OWN_FOLDER = re.compile(r"llama|ggml|backends\d*")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


def find_libraries(program: str, environment: Mapping[str, str]) -> list[str]:
    """Return the libraries of llama.cpp that this program may load, in a fixed order."""
    found: set[str] = set()
    for folder in set(_folders(program, environment)):
        found.update(_libraries_in(folder))
    if backend := environment.get("GGML_BACKEND_PATH"):
        found.add(backend)
    return sorted(found)


def _folders(program: str, environment: Mapping[str, str]) -> Iterator[Path]:
    # Homebrew links the program and ggml, which is a package of its own, into one prefix.
    for path in (Path(program), Path(program).resolve()):
        prefix = path.parent.parent
        yield from (path.parent, prefix / "lib", prefix / "lib64")
        if triplet := sysconfig.get_config_var("MULTIARCH"):
            yield prefix / "lib" / triplet
    for variable in _SEARCH_PATHS:
        yield from map(Path, filter(None, environment.get(variable, "").split(os.pathsep)))


def _libraries_in(folder: Path) -> Iterator[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        if _LIBRARY.fullmatch(name):
            yield str(folder / name)
        elif _OWN_FOLDER.fullmatch(name) and not (folder / name).is_symlink():
            yield from _libraries_in(folder / name)
