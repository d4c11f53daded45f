"""Linux's drivers and Windows, on stand-ins that answer as their documentation says."""

import ctypes
import platform
import sys
from types import SimpleNamespace

import psutil
import pytest

from llamafit.hardware import detect, windows
from llamafit.hardware import linux as sysfs
from llamafit.hardware import ram as host
from llamafit.hardware.nvidia import NvmlCard
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options
from llamafit.planner.decisions import solve
from llamafit.units import GIB, MIB, Size
from tests import support


@pytest.fixture
def system(monkeypatch, tmp_path):
    """Sets what the system says. Sizes are in GiB."""

    def set_up(name, total, available, installed=None):
        pages = {"total": total, "available": available}
        memory = SimpleNamespace(**{key: int(gib * GIB) for key, gib in pages.items()})
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(windows, "installed_ram_bytes", lambda: installed and installed * GIB)
        monkeypatch.setattr(windows, "available_commit_bytes", lambda: None)
        monkeypatch.setattr(detect, "detect_ram", lambda: host.detect_ram(tmp_path, name))
        monkeypatch.setattr(detect, "read_gpus", lambda: sysfs.read_gpus(tmp_path))
        monkeypatch.setattr(detect, "read_cards", list)

    return set_up


def add_gpu(root, address, pci_id, files=None):
    if sys.platform == "win32":
        pytest.skip("Windows: a file name cannot have sysfs's colons")
    folder, drm = root / "sys/devices/pci0000:00" / address, root / "sys/class/drm"
    vendor, device = pci_id.split(":")
    for name, text in {"vendor": f"0x{vendor}", "device": f"0x{device}", **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    index = len(list(drm.glob("card?")))
    for name in (f"card{index}", f"card{index}-DP-1", f"renderD{128 + index}"):
        (drm / name).mkdir(parents=True)
        (drm / name / "device").symlink_to(folder)


def amdgpu(vram_mib, gtt_mib, apu, used_mib=300):
    files = {"hwmon/hwmon2/in0_label": "vddgfx"}
    if apu:
        files["hwmon/hwmon2/in1_label"] = "vddnb"
    sizes = {"vram_total": vram_mib, "vram_used": used_mib, "gtt_total": gtt_mib}
    return files | {f"mem_info_{name}": mib * MIB for name, mib in sizes.items()}


def detected(*lines, environment=None, **options):
    lister = support.Lister("".join(f"  {line}\n" for line in lines))
    return detect.detect(Options(**options), Settings(), lister, environment or {})


def strix_halo(backend, total_mib, free_mib):
    return f"{backend}0: AMD Radeon 8060S Graphics ({total_mib} MiB, {free_mib} MiB free)"


def test_linux_tells_unknown_chips_of_one_name_apart(system, tmp_path):
    system("linux", 62, 55)
    add_gpu(tmp_path, "0000:03:00.0", "1002:aaaa", amdgpu(24576, 31744, apu=False))
    add_gpu(tmp_path, "0000:7a:00.0", "1002:bbbb", amdgpu(512, 20000, apu=True))
    add_gpu(tmp_path, "0000:00:02.0", "8086:cccc")
    machine = detected(
        "ROCm0: AMD Radeon Graphics (20000 MiB, 19900 MiB free)",
        "ROCm1: AMD Radeon Graphics (24576 MiB, 24000 MiB free)",
        "SYCL0: Intel(R) Something (9000 MiB, 9000 MiB free)",
    )
    assert [(d.integrated, d.evidence.source) for d in machine.as_listed] == [
        (True, "reported"),
        (False, "reported"),
        (True, "reported"),
    ]


def test_an_intel_card_with_no_name_is_known_by_its_id(system, tmp_path):
    system("linux", 62, 55)
    add_gpu(tmp_path, "0000:00:02.0", "8086:e211")  # where a virtual machine may put it
    (device,) = detected("Vulkan0: Intel(R) Graphics (24480 MiB, 22000 MiB free)").devices
    assert not device.integrated


# A Strix Halo of 128 GiB: the system, its RAM, the line, and the GiB that are set aside.
CARVE_OUTS = [
    ("linux", 94, strix_halo("Vulkan", 32768 + 48128, 80400), 32),
    ("linux", 62, strix_halo("Vulkan", 65536 + 31744, 96800), 64),
    ("linux", 31, strix_halo("Vulkan", 98304 + 15872, 113700), 96),
    ("linux", 62, strix_halo("ROCm", 65536, 65200), 64),
    ("linux", 31, strix_halo("ROCm", 98304, 28160), 96),  # an old build lists RAM as free
    ("win32", 95.8, strix_halo("Vulkan", 111206, 105600), 32),
    ("win32", 63.65, strix_halo("Vulkan", 114330, 108600), 64),
    ("win32", 31.6, strix_halo("Vulkan", 114507, 108700), 96),
    ("win32", 95.8, strix_halo("ROCm", 91500, 91300), 32),
    ("win32", 63.65, strix_halo("ROCm", 102134, 101980), 64),
    ("win32", 31.6, strix_halo("ROCm", 110511, 110357), 96),
]


@pytest.mark.parametrize(("name", "ram_gib", "line", "carved_gib"), CARVE_OUTS)
def test_a_carve_out_adds_to_ram(system, tmp_path, name, ram_gib, line, carved_gib):
    system(name, ram_gib, ram_gib - 3.5, installed=128)
    if name == "linux":
        files = amdgpu(carved_gib * 1024, ram_gib * 512, apu=True)
        add_gpu(tmp_path, "0000:c5:00.0", "1002:1586", files)
    machine = detected(line)
    (device,) = machine.devices
    assert (device.pool, device.carve_out.total_bytes) == ("host", carved_gib * GIB)
    assert device.carve_out.evidence.source == "reported"
    plan = solve(support.inputs("gpt-oss-120b", machine, "-c 32k"))
    assert plan.fits and plan.ram_weight_bytes == 0
    on_cpu = sum(item.size_bytes for item in plan.host.items if item.place == "host")
    assert on_cpu <= machine.ram_bytes and plan.host.planned_bytes < 128 * GIB


@pytest.mark.parametrize(("ram_gib", "line", "carved_gib"), [case[1:] for case in CARVE_OUTS[:5]])
def test_a_carve_out_is_guessed_where_nothing_tells(system, ram_gib, line, carved_gib):
    system("linux", ram_gib, ram_gib - 3.5)
    found = detected(line).devices[0].carve_out
    assert (found.total_bytes, found.evidence.source) == (carved_gib * GIB, "assumed")
    assert found.free_bytes > (carved_gib - 2) * GIB


@pytest.mark.parametrize(
    ("ram_gib", "line", "files"),
    [
        (124, strix_halo("ROCm", 131072, 124517), None),
        (124, strix_halo("Vulkan", 131584, 129781), None),
        (62, strix_halo("ROCm", 65536, 60000), amdgpu(512, 65536, apu=True)),
        (94, strix_halo("ROCm", 48128, 48000), amdgpu(32768, 48128, apu=True)),
    ],
    ids=["a large loan", "the same by Vulkan", "a loan like a carve-out", "one that ROCm skips"],
)
def test_borrowed_ram_is_not_counted_twice(system, tmp_path, ram_gib, line, files):
    system("linux", ram_gib, ram_gib - 3.5)
    if files:
        add_gpu(tmp_path, "0000:c5:00.0", "1002:1586", files)
    assert detected(line).devices[0].carve_out is None


def test_the_cpu_cannot_use_a_carve_out(system):
    system("linux", 31, 27.5)
    machine = detected(strix_halo("Vulkan", 114176, 113700))
    assert solve(support.inputs("llama-3.3-70b", machine, "-c 8k")).fits
    assert not solve(support.inputs("llama-3.3-70b", machine, "-c 8k -ngl 0")).fits


@pytest.mark.parametrize(
    "line", [strix_halo("ROCm", 98304, 50000), strix_halo("ROCm", 15872, 9000)]
)
def test_vram_is_obeyed_on_a_carve_out(system, line):
    system("linux", 31, 27.5)
    plan = solve(support.inputs("gpt-oss-120b", detected(line, vram=(Size(70 * GIB),)), "-c 8k"))
    assert plan.fits and plan.ram_weight_bytes == 0
    plan = solve(support.inputs("gpt-oss-120b", detected(line, vram=(Size(50 * GIB),)), "-c 8k"))
    assert plan.fits and 45 * GIB < plan.device_pools[0].planned_bytes <= 50 * GIB


def test_rocm_on_windows_stays_inside_a_carve_out_of_96(system):
    system("win32", 31.6, 26, installed=128)
    assert detected(strix_halo("ROCm", 110511, 110357)).devices[0].free_bytes < 98988 * MIB


@pytest.mark.parametrize(("answer", "expected"), [(1, 128 * GIB), (0, None)])
def test_windows_gives_its_installed_ram_in_kibibytes(monkeypatch, answer, expected):
    def call(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_ulonglong))[0] = 134_217_728 if answer else 0
        return answer

    kernel = SimpleNamespace(GetPhysicallyInstalledSystemMemory=call)
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: kernel, raising=False)
    assert windows.installed_ram_bytes() == expected


@support.not_on_windows("Linux's limits are read with the resource module")
@pytest.mark.sets_platform
def test_wsl_shares_its_cards_with_the_desktop(system, monkeypatch):
    system("linux", 15.5, 14)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    machine = detected("CUDA0: NVIDIA GeForce RTX 5060 Ti (16310 MiB, 15159 MiB free)")
    assert machine.devices[0].margin_bytes == 512 * MIB and not machine.can_pin_ram


def test_a_jetson_whose_nvml_has_another_name_and_no_memory(system, monkeypatch):
    system("linux", 7.4, 5.3)
    monkeypatch.setattr(detect, "read_cards", lambda: [NvmlCard("Orin (nvgpu)", None, None, None)])
    machine = detected("CUDA0: Orin (7619 MiB, 5400 MiB free)")
    assert machine.devices[0].pool == "host"
    assert not solve(support.inputs("llama-3.1-8b", machine, "-c 8k")).fits


def test_rocm_is_limited_to_what_amdgpu_has_free(system, tmp_path):
    system("linux", 62, 55)
    add_gpu(tmp_path, "0000:03:00.0", "1002:744c", amdgpu(24560, 31744, False, used_mib=3000))
    (device,) = detected("ROCm0: Radeon RX 7900 XTX (24560 MiB, 24500 MiB free)").devices
    assert (device.free_bytes, device.gtt_bytes) == (21560 * MIB, 31744 * MIB)


@pytest.mark.parametrize(
    ("name", "is_warned"),
    [
        ("Intel(R) UHD Graphics 770 (ADL-S GT1)", True),
        ("Intel(R) Graphics (RPL-P)", True),
        ("Intel(R) Iris(R) Xe Graphics", True),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", False),
        ("Intel(R) Graphics (LNL)", False),
        ("Intel(R) Graphics (BMG G21)", False),
        ("AMD Radeon 780M Graphics (RADV PHOENIX)", False),
    ],
)
def test_a_small_intel_igpu_is_warned_of(system, name, is_warned):
    system("linux", 32, 28)
    machine = detected(f"Vulkan0: {name} (12000 MiB, 11000 MiB free)")
    assert ("slower than the CPU" in " ".join(list(machine.warnings))) == is_warned
