"""Card or iGPU, on the device lists of real machines."""

import tomllib

import pytest

from llamafit.hardware import detect
from llamafit.hardware.ram import Ram
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options
from llamafit.units import GIB
from tests import support

LISTS = tomllib.loads((support.ROOT / "tests/data/device-lists.toml").read_text("utf-8"))


@pytest.mark.parametrize("case", LISTS.values(), ids=list(LISTS))
def test_the_kinds_and_the_devices_in_use(monkeypatch, case):
    ram_bytes = int(case["ram"] * GIB)
    monkeypatch.setattr(detect, "read_cards", list)
    monkeypatch.setattr(detect, "read_gpus", list)
    monkeypatch.setattr(detect, "detect_ram", lambda: Ram(ram_bytes, ram_bytes // 2))
    machine = detect.detect(Options(), Settings(), support.Lister(case["lines"]), {})
    assert [d.name for d in machine.as_listed if not d.integrated] == case["discrete"]
    assert [d.name for d in machine.devices] == case.get("used", case["discrete"])
