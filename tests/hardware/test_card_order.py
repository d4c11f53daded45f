"""Which of NVML's cards a listed GPU is, and what NVML's figure does to the server's."""

import json

import pytest

from llamafit.units import MIB
from tests import support

pytestmark = pytest.mark.usefixtures("lab")

# NVML's order. The servers' own figures leave out other programs, as they do on Windows.
SMALL = "RTX 3060:12288:8.6:blind"
BUSY = "RTX 3090:24576:8.6:fastest:blind:used=20000"
IDLE = "RTX 3090:24576:8.6:fastest:blind"
ON_VULKAN = "NVIDIA GeForce RTX 3090:24576:vulkan:chip=rtx"


def free_mib(build, cards, **environment):
    before = ["env", *(f"{k}={v}" for k, v in environment.items()), *support.on_cards(*cards)]
    result = support.run("devices", "--json", "--server", support.server(build), before=before)
    return [device["available"] // MIB for device in json.loads(result.stdout)["devices"]]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, [4276, 24276, 11988]),  # each less the 300 MiB of the server's context
        ({"CUDA_VISIBLE_DEVICES": "1"}, [24276]),
        ({"CUDA_VISIBLE_DEVICES": "2,1,0"}, [11988, 24276, 4276]),
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [4276]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-51a00002"}, [24276]),
    ],
)
def test_twins_are_told_apart_by_cudas_order(environment, expected):
    assert free_mib("debian", [SMALL, BUSY, IDLE], **environment) == expected


def test_cuda_may_put_the_smaller_card_first():
    cards = [card.replace(":fastest", "") for card in (BUSY, IDLE)] + [f"{SMALL}:fastest"]
    assert free_mib("debian", cards, CUDA_VISIBLE_DEVICES="1") == [4276]


def test_an_nvidia_card_under_vulkan_has_nvmls_figure():
    cards = [f"{ON_VULKAN}:blind", f"{ON_VULKAN}:blind:used=20000"]
    assert free_mib("debian-vulkan", cards, CUDA_VISIBLE_DEVICES="1") == [24576, 4576]
    assert free_mib("debian-vulkan", cards, GGML_VK_VISIBLE_DEVICES="1") == [4576]
