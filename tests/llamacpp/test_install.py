"""The command that replaces a CPU-only build."""

import sys

import pytest

from llamafit.hardware import detect, windows
from llamafit.hardware.linux import DrmGpu
from llamafit.hardware.nvidia import NvmlCard
from llamafit.llamacpp.install import gpu_build
from llamafit.units import GIB
from tests.support import zoo


@pytest.mark.parametrize(
    ("system", "server", "marker", "is_nvidia", "command"),
    [
        ("linux", "env/bin", "env/conda-meta/x", True, '"llama.cpp=*=cuda*"'),
        ("win32", "env/Library/bin", "env/conda-meta/x", True, '"llama.cpp=*=cuda*"'),
        ("linux", "env/bin", "env/conda-meta/x", False, "llama.app/install.sh"),
        ("linux", "usr/bin", "var/lib/dpkg/info/llama.cpp-tools.list", True, "backend-cuda"),
        ("linux", "usr/bin", "var/lib/dpkg/info/llama.cpp-tools.list", False, "backend-vulkan"),
        (
            "linux",
            "src/bin",
            "var/lib/dpkg/info/llama.cpp-tools.list",
            True,
            "llama.app/install.sh",
        ),
        ("win32", "llama", "x", False, 'powershell -c "irm https://llama.app/install.ps1 | iex"'),
        ("darwin", "llama", "x", False, "brew install llama.cpp"),
    ],
)
def test_it_follows_the_way_the_server_was_installed(
    monkeypatch, tmp_path, system, server, marker, is_nvidia, command
):
    (tmp_path / marker).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / marker).touch()
    monkeypatch.setattr(sys, "platform", system)
    assert (
        command in gpu_build(str(tmp_path / server / "llama-server"), is_nvidia, tmp_path).command
    )


@pytest.mark.parametrize(
    ("module", "reader", "found", "is_warned"),
    [
        (detect, "read_cards", NvmlCard("NVIDIA GeForce RTX 3060", "GPU-0", GIB, GIB), True),
        (detect, "read_gpus", DrmGpu("1002", "744c", False), True),
        (detect, "read_gpus", DrmGpu("8086", "e20b", False), True),
        (detect, "read_gpus", DrmGpu("8086", "46a6", True), False),
        (windows, "gpu_names", "AMD Radeon RX 7900 XTX", True),
        (windows, "gpu_names", "Intel(R) UHD Graphics 770", False),
        (windows, "gpu_names", "Microsoft Basic Display Adapter", False),
    ],
)
def test_a_build_that_lists_no_gpu(
    cli, stored_server, monkeypatch, module, reader, found, is_warned
):
    monkeypatch.setattr(detect, "read_gpus", list)
    monkeypatch.setattr(windows, "gpu_names", list)
    monkeypatch.setattr(module, reader, lambda: [found])
    line = "explain", zoo("tiny-dense"), "--server", stored_server(), "--no-probe"
    shown = cli(*line, terminal=True).out
    assert (f"`{gpu_build('', False).command}`" in shown) == is_warned  # and on one line
