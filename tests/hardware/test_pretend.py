"""Pretend machines by name, and the speeds of real devices."""

import subprocess
import sys
import tomllib

import pytest

import llamafit
from llamafit.hardware import rates
from llamafit.hardware.cpu import Cpu
from llamafit.hardware.detect import detect
from llamafit.hardware.linux import PcieSlot, read_pcie_slots
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import NvmlCard
from llamafit.hardware.ram import Ram
from llamafit.hardware_options import Link
from llamafit.llamacpp.settings import Settings
from llamafit.options import OPTIONS, make_options
from llamafit.units import GIB, MIB
from tests import support

pytestmark = pytest.mark.usefixtures("cli")


def machine(**texts):
    given = {option: [texts[option.field]] for option in OPTIONS if option.field in texts}
    return detect(make_options(given, {}), Settings(), None, {})


@pytest.mark.parametrize(
    ("text", "cards"),
    [
        ("3090", [("CUDA0", 24, 936)]),
        ("2x3090", [("CUDA0", 24, 936), ("CUDA1", 24, 936)]),
        (" 2 × RTX 3090 ", [("CUDA0", 24, 936), ("CUDA1", 24, 936)]),
        ("3090x2", [("CUDA0", 24, 936), ("CUDA1", 24, 936)]),
        ("2x24G", [("CUDA0", 24, None), ("CUDA1", 24, None)]),
        ("RTX 4060 Ti:16G", [("CUDA0", 16, 288)]),
        ("MSI 4060Ti16G OC", [("CUDA0", 16, 288)]),
        ("3090+3060", [("CUDA0", 24, 936), ("CUDA1", 12, 360)]),
        ("3060Ti", [("CUDA0", 8, 448)]),
        ("3090,24G", [("CUDA0", 24, 936), ("CUDA1", 24, None)]),
        ("4090, R9700", [("CUDA0", 24, 1008), ("ROCm0", 32, 640)]),
        ("2xvulkan:R9700", [("Vulkan0", 32, 640), ("Vulkan1", 32, 640)]),
        ("sycl:B580:11,5G", [("SYCL0", 11.5, 456)]),
        ("8,192MiB,vulkan:7,5G", [("CUDA0", 8, None), ("Vulkan0", 7.5, None)]),
    ],
)
def test_cards(text, cards):
    devices = machine(gpu=text).devices
    assert [(d.name, d.total_bytes / GIB, d.bandwidth_gbps) for d in devices] == cards


def test_a_named_card_has_all_its_figures():
    (card,) = machine(gpu="4060").devices
    assert (card.tflops, card.architecture, card.capability) == (15.1, "ada", (8, 9))
    assert card.link_gbps == pytest.approx(12.5)  # it has eight lanes


def test_a_pretend_t4_offers_no_more_than_a_real_one():
    assert machine(gpu="T4").devices[0].free_bytes / MIB == pytest.approx(14807, rel=0.02)


@pytest.mark.parametrize(
    ("text", "name", "ram_gib", "gbps", "arm"),
    [
        ("M2 Ultra:192G", "MTL0", 192, 800, True),
        ("DGX Spark", "CUDA0", 128, 273, True),
        ("rocm:Strix Halo:128G", "ROCm0", 128, 256, False),
        ("780M:64G", "Vulkan0", 64, 90, False),
    ],
)
def test_unified_machines(text, name, ram_gib, gbps, arm):
    found = machine(unified=text)
    (device,) = found.devices
    assert (device.name, device.integrated, device.link_gbps, found.arm) == (name, True, None, arm)
    assert found.ram_total_bytes == ram_gib * GIB > found.ram_bytes
    assert device.bandwidth_gbps == found.assumptions.ram_gbps == gbps


def test_a_named_mac_has_the_limit_of_any_mac():
    named, plain = (machine(unified=text).devices[0] for text in ("M4 Max:64G", "metal:64G"))
    assert named.free_bytes == plain.free_bytes < 64 * GIB


def test_installed_ram_is_not_a_budget():
    installed = machine(gpu="3090", system_ram="32G")
    assert (installed.ram_total_bytes, round(installed.ram_bytes / GIB, 1)) == (32 * GIB, 28.8)
    assert machine(gpu="3090", system_ram="32G", ram="50%").ram_bytes == 16 * GIB
    assert machine(system_ram="256G").ram_bytes == 248 * GIB
    assert machine(unified="M4 Max", system_ram="36G").devices[0].bandwidth_gbps == 410


@pytest.mark.parametrize(
    ("text", "gbps"),
    [
        ("DDR4-3200", 51.2),
        ("ddr5 6000", 96),
        ("DDR5-4800x8", 307.2),
        ("LPDDR5X-8000 x 4", 256),
        ("3200 MHz", 51.2),
        ("80GB/s", 80),
        ("89,6 GB/s", 89.6),
    ],
)
def test_the_speed_of_ram(text, gbps):
    assert machine(ram_speed=text).assumptions.ram_gbps == pytest.approx(gbps)


@pytest.mark.parametrize("text", ["3x4", "3.0 x4", "PCIe 3.0 x4", "Gen3x4", "PCI Express 3.0 x4"])
def test_pcie_is_the_first_cards_link(text):
    assert [d.link_gbps for d in machine(gpu="2x3090", pcie=text).devices] == [3.1, 25]


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (["--gpu", "3095"], ["not in the catalogue", "RTX 3090"]),
        (["--gpu", "4060 Ti"], ["needs its size", "4060 Ti:8G", "4060 Ti:16G"]),
        (["--gpu", "RTX 6000"], ["Quadro RTX 6000", "RTX 6000 Ada"]),
        (["--gpu", "24"], ["24G"]),
        (["--gpu", "vulcan:16G"], ["vulkan:"]),
        (["--gpu", "0x3090"], ["1 to 16"]),
        (["--gpu", "cuda:R9700"], ["rocm or vulkan"]),
        (["--gpu", "M4 Max:64G"], ["--unified"]),
        (["--unified", "3090"], ["--gpu"]),
        (["--unified", "M4:16G", "--system-ram", "32G"], ["once"]),
        (["--unified", "M4:16G", "--pcie", "4x16"], ["has none"]),
        (["--system-ram", "50%"], ["64G"]),
        (["--ram-speed", "3200"], ["DDR4-3200"]),
        (["--ram-speed", "DDR4-3200x0"], ["DDR4-3200"]),
        (["--ram-speed", "DDR4-25600"], ["DDR4-3200"]),
        (["--gpu", "hip:7900 XTX"], ["rocm"]),
        (["--pcie", "16x4"], ["4x16"]),
    ],
)
def test_bad_hardware(cli, words, phrases):
    assert cli("devices", *words).is_error(2, *phrases)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--gpu", "24,24G"], ["24.24G", "24G,24G"]),
        (["--gpu", "8192,8192M"], ["8192.8192M", "8192M,8192M"]),
        (["--gpu", "2x24G", "--vram", "20,6G"], ["20.6G", "20G,6G"]),
        (["--gpu", "2x24G", "--vram", "90,50%"], ["90.50%", "90%,50%"]),
        (["--gpu", "24G", "--vram", "20,6G"], []),
        (["--gpu", "2x24G", "--vram", "20,6G,7,5G"], []),
        (["--gpu", "7,5G"], []),
        (["--gpu", "3090,24G"], []),
    ],
)
def test_a_decimal_comma_that_could_be_a_list_is_pointed_out(cli, words, said):
    warnings = cli("devices", *words, "--json").warnings
    assert len(warnings) == bool(said) and all(phrase in warnings[0] for phrase in said)


def test_the_library_takes_them_as_keywords():
    options = {"gpu": "2x3090", "system_ram": "32G", "ram_speed": "DDR4-3200", "pcie": "3x16"}
    pools = llamafit.plan(support.zoo("tiny-dense"), **options).to_dict()["pools"]
    assert [pool["name"] for pool in pools] == ["CUDA0", "CUDA1", "host"]
    assert pools[-1]["available"] / GIB == pytest.approx(28.8)


def test_the_driver_describes_a_card_that_the_catalogue_lacks():
    card = NvmlCard("NVIDIA X", "u", GIB, GIB, (8, 9), 500, tflops=40, link=Link(4, 4))
    (device,) = rates.add_speeds(
        [Device("CUDA0", "NVIDIA X", GIB, GIB, uuid="u")], [card], 64 * GIB
    )
    assert (device.bandwidth_gbps, device.tflops, device.architecture) == (500, 40, "ada")
    assert device.link_gbps == Link(4, 4).gbps


def test_a_simulated_card_has_the_link_of_its_slot(lab):
    cards = support.on_cards("NVIDIA GeForce RTX 3090:24576:8.6:pcie=3x4")
    code = "from llamafit.hardware.nvidia import read_cards; print(*read_cards()[0].link)"
    assert subprocess.check_output([*cards, sys.executable, "-c", code], text=True) == "3 4\n"


def test_a_nameless_radeon_is_known_by_its_target():
    listed = [Device("ROCm0", "AMD Radeon Graphics", 32752 * MIB, 0, "ROCm", target="gfx906")]
    (device,) = rates.add_speeds(listed, [], 64 * GIB)
    assert (device.bandwidth_gbps, device.architecture) == (1024, "gcn")


def test_each_card_gets_its_own_slot(monkeypatch):
    slots = [
        PcieSlot("amd", 512 * MIB, Link(4, 16)),  # the processor's graphics
        PcieSlot("amd", 24560 * MIB, Link(4, 16)),
        PcieSlot("amd", 24560 * MIB, Link(3, 4)),
    ]
    monkeypatch.setattr(rates, "read_pcie_slots", lambda: slots)
    listed = [Device(f"ROCm{i}", "Radeon RX 7900 XTX", 24560 * MIB, 0, "ROCm") for i in range(3)]
    assert [d.link_gbps for d in rates.add_speeds(listed, [], 64 * GIB)] == [25, 3.1, 25]


@support.not_on_windows("a file name cannot have sysfs's colons")
def test_sysfs_gives_the_narrowest_hop(tmp_path):
    def card(number, vendor, *hops):
        folder = tmp_path / "sys/devices/pci0000:00"
        for index, (speed, lanes) in enumerate(hops):
            folder /= f"0000:0{number}:0{index}.0"
            folder.mkdir(parents=True)
            (folder / "max_link_speed").write_text(f"{speed} GT/s PCIe\n")
            (folder / "current_link_width").write_text(f"{lanes}\n")
        (folder / "vendor").write_text(f"{vendor}\n")
        node = tmp_path / f"sys/class/drm/renderD{130 - number}"
        node.mkdir(parents=True)
        (node / "device").symlink_to(folder)

    card(1, "0x1002", (8.0, 4), (16.0, 4), (16.0, 16), (16.0, 16))
    card(2, "0x8086", (32.0, 8), (16.0, 8), (2.5, 1), (2.5, 1))
    card(3, "0x8086", ("Unknown", 0))
    assert read_pcie_slots(tmp_path) == [
        PcieSlot("amd", None, (3, 4)),
        PcieSlot("intel", None, (4, 8)),
    ]


IDLE_CARDS = tomllib.loads((support.ROOT / "tests/data/idle-cards.toml").read_text("utf-8"))


@pytest.mark.parametrize(("name", "listed_mib"), IDLE_CARDS.items())
def test_a_pretend_card_has_what_a_real_one_lists(cli, name, listed_mib):
    (device,) = cli("devices", "--gpu", name, "--json").json["devices"]
    assert abs(device["available"] // MIB - listed_mib) <= 100


@pytest.mark.sets_platform
def test_a_pretend_machine_takes_nothing_of_this_one(monkeypatch):
    def plans():
        model, options = support.zoo("qwen3-30b-a3b"), {"gpu": "3060", "system_ram": "64G"}
        return [llamafit.plan(model, flags, **options).to_dict() for flags in ([], ["-t", "12"])]

    expected, module = plans(), "llamafit.hardware.detect"
    monkeypatch.setattr(f"{module}.read_cpu", lambda: Cpu(1, 8, 1, numa_nodes=2))
    monkeypatch.setattr(f"{module}.detect_ram", lambda: Ram(8 * GIB, GIB, commit_bytes=GIB))
    for system in ("win32", "darwin"):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            assert plans() == expected
