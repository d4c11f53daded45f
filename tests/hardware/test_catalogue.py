"""Names as people type them and as servers list them. The figures are the makers'."""

import tomllib

import pytest

from llamafit.hardware import catalogue
from llamafit.llamacpp.backends import BACKENDS
from llamafit.units import GIB, MIB


@pytest.mark.parametrize(
    ("typed", "name", "gib", "gbps"),
    [
        ("3090", "GeForce RTX 3090", 24, 936),
        ("rtx3090ti", "GeForce RTX 3090 Ti", 24, 1008),
        ("NVIDIA GeForce RTX-4070 TiSuper", "GeForce RTX 4070 Ti SUPER", 16, 672),
        ("4090 mobile", "GeForce RTX 4090 Laptop", 16, 576),
        ("4090D", "GeForce RTX 4090 D", 24, 1008),
        ("3060", "GeForce RTX 3060", 12, 360),
        ("RTX 3060 8GB", "GeForce RTX 3060", 8, 240),
        ("2080 Ti 22G", "GeForce RTX 2080 Ti", 22, 616),
        ("rtxa6000", "RTX A6000", 48, 768),
        ("6000 ada", "RTX 6000 Ada", 48, 960),
        ("RTX PRO 6000", "RTX PRO 6000 Blackwell", 96, 1792),
        ("p40", "Tesla P40", 24, 347),
        ("A10G", "A10G", 24, 600),
        ("a100 80gb", "A100 PCIe", 80, 1935),
        ("7900xtx", "Radeon RX 7900 XTX", 24, 960),
        ("R9700", "Radeon AI PRO R9700", 32, 640),
        ("mi50 32gb", "Instinct MI50", 32, 1024),
        ("b580", "Arc B580", 12, 456),
        ("dgx_spark", "GB10", 128, 273),
        ("Ryzen AI Max+ 395 128GB", "Radeon 8060S", 128, 256),
        ("m4 16GB", "M4", 16, 120),
        ("m4max 36GB", "M4 Max", 36, 410),
        ("Apple M4 Max 64GB", "M4 Max", 64, 546),
        ("MacBook Pro M3 Max 14-core CPU 30-core GPU 96 GB", "M3 Max", 96, 300),
        ("Mac Studio M2 Ultra 192GB", "M2 Ultra", 192, 800),
    ],
)
def test_a_typed_name(typed, name, gib, gbps):
    hardware, size = catalogue.choose(typed)
    assert (hardware.name, size, hardware.bandwidth_gbps) == (name, gib * GIB, gbps)


@pytest.mark.parametrize(
    ("typed", "problem", "choices"),
    [
        ("4060 Ti", "size", ["GeForce RTX 4060 Ti:8G", "GeForce RTX 4060 Ti:16G"]),
        ("M2 Ultra", "size", ["M2 Ultra:64G", "M2 Ultra:192G"]),
        ("780M", "size", ["Radeon 780M:32G"]),
        ("RTX 6000", "several", ["Quadro RTX 6000", "RTX 6000 Ada", "RTX PRO 6000 Blackwell"]),
        ("3095", "not in", ["GeForce RTX 3090"]),
        ("RTX 3090 Super", "not in", ["GeForce RTX 3090"]),
        ("strix helo", "not in", ["Radeon 8060S"]),
        ("M4 Ultra", "not in", ["M3 Ultra"]),
        ("RTX", "not in", []),
    ],
)
def test_an_unclear_name_lists_the_nearest(typed, problem, choices):
    with pytest.raises(catalogue.UnclearNameError, match=problem) as error:
        catalogue.choose(typed)
    assert set(choices) <= set(error.value.choices)


@pytest.mark.parametrize(
    ("description", "mib", "name", "gbps"),
    [
        ("NVIDIA GeForce RTX 3080", 10240, "GeForce RTX 3080", 760),
        ("NVIDIA GeForce RTX 3080", 12045, "GeForce RTX 3080", 912),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", 8188, "GeForce RTX 4070 Laptop", 256),
        ("GeForce RTX 2070 with Max-Q Design", 8192, "GeForce RTX 2070 Laptop", 448),
        ("NVIDIA GeForce GTX 1060 6GB", 6072, "GeForce GTX 1060", 192),
        ("NVIDIA A100-SXM4-80GB", 81153, "A100 SXM", 2039),
        ("NVIDIA H100 80GB HBM3", 81090, "H100 SXM", 3352),
        ("Tesla V100-PCIE-32GB", 32494, "Tesla V100 PCIe", 897),
        ("NVIDIA RTX 4000 SFF Ada Generation", 20475, "RTX 4000 SFF Ada", 280),
        (
            "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
            97250,
            "RTX PRO 6000 Blackwell",
            1792,
        ),
        ("AMD Radeon RX 9070 XT (RADV GFX1201)", 16304, "Radeon RX 9070 XT", 640),
        ("AMD Radeon Graphics (RADV GFX1201)", 32624, "Radeon AI PRO R9700", 640),
        ("AMD Radeon Graphics (RADV GFX1151)", 126976, "Radeon 8060S", 256),
        ("AMD Radeon 780M Graphics (RADV PHOENIX)", 32000, "Radeon 780M", 90),
        ("Intel(R) Graphics (BMG G31)", 32656, "Arc Pro B70", 608),
        ("Intel(R) Arc(tm) A770 Graphics (DG2)", 16288, "Arc A770", 560),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", 32000, "Arc 140V", 136),
        ("Apple M3 Max", 36864, "M3 Max", 300),
        ("Apple M3 Max", 65536, "M3 Max", 400),
    ],
)
def test_a_listed_device(description, mib, name, gbps):
    hardware = catalogue.recognise(description, mib * MIB)
    assert (hardware.name, hardware.bandwidth_gbps) == (name, gbps)


@pytest.mark.parametrize(
    "description",
    ["", "AMD Radeon Graphics", "NVIDIA GeForce RTX 7090", "llvmpipe (LLVM 19.1.7, 256 bits)"],
)
def test_a_device_that_is_not_known_is_not_guessed(description):
    assert catalogue.recognise(description, 24 * GIB) is None


def test_every_row_is_whole_and_answers_to_each_of_its_names():
    sources = tomllib.loads(catalogue.FILE.read_text("utf-8"))["sources"]
    for row in catalogue.everything():
        assert set(row.backends) <= BACKENDS.keys() and row.source in sources, row
        assert (row.capability is not None) == (row.backend == "CUDA"), row
        assert row.unified or (row.pcie and row.memory_gib), row
        assert 1 < row.bandwidth_gbps / row.tflops < 150, row
        size = row.memory_gib[-1] * GIB if row.memory_gib else 32 * GIB
        for name in (row.name, *row.also):
            assert catalogue.choose(name, size)[0].name == row.name, name
