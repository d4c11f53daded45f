"""The part of benchmarks.accuracy that holds a plan against the peak of a server at work."""

import itertools
import statistics
import tempfile
from pathlib import Path

from llamafit.planner.choices import can_quantize
from tests import support
from tests.lab import gauntlet

CARDS = {
    "debian-vulkan": (
        "AMD Radeon RX 7900 XTX (RADV NAVI31):900000:vulkan",
        "AMD Radeon RX 6800 XT (RADV NAVI21):900000:vulkan:chip=rdna2:sms=72",
        "Intel(R) Arc(tm) B580 Graphics (BMG G21):900000:vulkan:chip=xe2",
        "AMD Radeon RX 9070 XT (RADV GFX1201):900000:vulkan:chip=rdna4:sms=64",
        "Intel(R) Arc(tm) A770 Graphics (DG2):900000:vulkan:chip=xe",
        "AMD Radeon VII (RADV VEGA20):900000:vulkan:chip=gcn:sms=60",
        "NVIDIA GeForce RTX 3090:900000:vulkan:chip=rtx",
    ),
    "debian-rocm": (
        "AMD Radeon RX 7900 XTX:900000:gfx1100",
        "AMD Radeon RX 6800 XT:900000:gfx1030:sms=36",
        "AMD Radeon RX 9070 XT:900000:gfx1201:sms=32",
        "AMD Instinct MI50:900000:gfx906:sms=60",
    ),
}
MOST_UNDER_MIB = 32
NO_HOST_CACHES = "--cache-ram 0 --ctx-checkpoints 0"


def flag_sets(name, build):
    yield "-c 32768 -ub 512"
    if can_quantize(support.inputs(name, support.machine(80))):
        yield "-c 32768 -ub 2048 -ctk q8_0 -ctv q8_0"
    # With a given context, ROCm fills the card with outgrown buffers before it frees them.
    if build == "debian-vulkan" and support.model(name).has_kv:
        yield "-c 8192 -ub 512 -fa off"


def cases(names, build):
    """The cards take turns."""
    cards = itertools.cycle(CARDS[build])
    for name in names:
        if name.startswith("tiny") or not support.model(name).traits.cache:
            continue
        for flags in flag_sets(name, build):
            yield gauntlet.Case(name, name, f"{flags} {NO_HOST_CACHES}", [next(cards)], build)


def report(names, build):
    """Whether any case failed."""
    errors, failed = [], False
    for case in cases(names, build):
        with tempfile.TemporaryDirectory() as folder:
            result = gauntlet.run(case, " ".join(support.LLAMAFIT), support.ZOO, Path(folder))
        flags = case.flags.removesuffix(NO_HOST_CACHES)
        label = f"{case.model:<22}{flags:<40}{case.gpus[0].split(':')[0][:24]:<26}"
        if result.outcome != "held":
            print(f"{label}{result.outcome}", flush=True)
            failed = True
            continue
        (planned,), (peak,) = result.planned_mib, result.peak_mib
        print(f"{label}planned {planned} MiB, peak {peak}: {planned - peak:+}", flush=True)
        errors.append(planned - peak)
    print(
        f"{len(errors)} runs: planned less peak is from {min(errors):+} to {max(errors):+} MiB, "
        f"with a median of {statistics.median(errors):+.0f}"
    )
    return failed or min(errors) < -MOST_UNDER_MIB
