"""What a device's name tells about it."""

import re

# Makers' figures in GB/s, for devices that NVML does not describe. The first match counts, and
# a chip that is sold with two bandwidths has the lower.
_BANDWIDTHS = {
    "GB10": 273, "80[56]0S": 256, "890M": 120, "780M": 90,
    "M[123] Ultra": 800, "M[12] Max": 400, "M3 Max": 300, "M4 Max": 410, "M[12] Pro": 200,
    "M3 Pro": 150, "M4 Pro": 273, "M1$": 68, "M[23]$": 100, "M4$": 120, "M5$": 153,
    "RX 7900 XTX": 960, "RX 7900 XT": 800, "RX 7800 XT": 624, "RX 9070": 640, "R9700": 640,
    "RX 9060 XT": 320, "RX 6[89]00(?: XT)?": 512, "MI50": 1024, "B580": 456, "A770": 512,
    "RTX 5090$": 1792, "RTX 4090$": 1008, "RTX 3090$": 936, "RTX 3060$": 360,
}  # fmt: skip

_INTEGRATED = re.compile(
    r"^Apple |\bGB10\b|\bOrin\b|\bThor\b|Tegra|Xavier|Mali|Adreno|llvmpipe|SwiftShader"
    r"|Radeon Graphics|Radeon \d{3,4}[MS]\b|Vega \d+ Graphics|Custom GPU"
    r"|Intel (?:UHD |HD |Arc )?Graphics|Iris(?!.*MAX)|Arc (?:Pro )?1\d0[VT]"
)


def plain_name(description: str) -> str:
    """The same for every backend that lists the device: no driver name, no (R) or (TM)."""
    return " ".join(re.sub(r"\((?:R|TM|tm)\)|\s\(.*", "", description).split())


def short_name(description: str) -> str:
    return re.sub(r"^(?:NVIDIA |GeForce |AMD |Intel )+", "", plain_name(description))


def is_integrated(description: str) -> bool:
    return bool(_INTEGRATED.search(plain_name(description)))


def bandwidth_gbps(description: str) -> float | None:
    name = plain_name(description)
    return next(
        (gbps for chip, gbps in _BANDWIDTHS.items() if re.search(rf"\b{chip}\b", name)), None
    )
