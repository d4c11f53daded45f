"""Choosing the devices anew, once the server has said which of them it takes."""

from types import SimpleNamespace

from msgspec import structs

from llamafit.launch.probing import adopt_server_devices
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options
from llamafit.units import GIB, Size
from tests import support


def test_a_routers_model_keeps_its_share_of_the_budget():
    job = SimpleNamespace(options=Options(vram=(Size(20 * GIB),)), settings=Settings())
    machine = support.machine(24, 24)
    shares = tuple(structs.replace(d, free_bytes=6 * GIB, limited=True) for d in machine.devices)
    chosen = adopt_server_devices(job, structs.replace(machine, devices=shares), ["CUDA0", "CUDA1"])
    assert [device.free_bytes for device in chosen.devices] == [6 * GIB, 6 * GIB]
