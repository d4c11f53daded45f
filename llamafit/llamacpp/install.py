"""The commands that install llama.cpp, for a user who has none or only a build for the CPU."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

# llama.cpp's own installer picks the backend for the GPU that it finds. Homebrew's build has Metal.
_INSTALLER = "curl -LsSf https://llama.app/install.sh | sh"
_INSTALLED_AS = "~/.local/bin/llama"
_BY_PLATFORM = {
    "win32": 'powershell -c "irm https://llama.app/install.ps1 | iex"',
    "darwin": "brew install llama.cpp",
}
_DEBIAN_PACKAGE = "var/lib/dpkg/info/llama.cpp-tools.list"


class GpuBuild(NamedTuple):
    command: str
    replaces_server: bool  # if not, the old server may still come first on PATH
    path: str | None = None  # of the new server, where that is known


def how_to_get() -> str:
    command = _BY_PLATFORM.get(sys.platform, _INSTALLER)
    return f"Install llama.cpp with `{command}`, or name your llama-server with --server."


def gpu_build(server: str, is_nvidia: bool, root: Path = Path("/")) -> GpuBuild:
    """How to get a build for the GPU, in the way that `server` was installed if that is known."""
    path = Path(os.path.realpath(server))
    prefixes = path.parents[1:3]  # conda has programs in bin, and on Windows in Library/bin
    if is_nvidia and any((prefix / "conda-meta").is_dir() for prefix in prefixes):
        return GpuBuild('conda install -c conda-forge "llama.cpp=*=cuda*"', replaces_server=True)
    if path.is_relative_to(root / "usr/bin") and (root / _DEBIAN_PACKAGE).exists():
        backend = "cuda" if is_nvidia else "vulkan"
        return GpuBuild(f"sudo apt install libggml0-backend-{backend}", replaces_server=True)
    if command := _BY_PLATFORM.get(sys.platform):
        return GpuBuild(command, replaces_server=False)
    return GpuBuild(_INSTALLER, replaces_server=False, path=_INSTALLED_AS)
