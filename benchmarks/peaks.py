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
MOST_OVER_MIB = 200  # for a plan with a projector or a draft, which may never be under
NO_HOST_CACHES = "--cache-ram 0 --ctx-checkpoints 0"

CUDA_CARDS = ("NVIDIA GeForce RTX 3090:900000:8.6", "NVIDIA GeForce RTX 5090:900000:12.0")
PROJECTORS = {
    "gemma-3-12b-mmproj": "gemma-3-12b",
    "gemma4v-mmproj": "gemma-4-26b-a4b",
    "gemma4v-gemma4a-mmproj": "gemma-4-e4b",
    "gemma4uv-mmproj": "gemma-3-12b",
    "qwen3vl-mmproj": "qwen3.5-27b",
    "qwen25vl-mmproj": "qwen3.5-27b",
    "pixtral-mmproj": "qwen3-32b",
    "ultravox-mmproj": "llama-3.1-8b",
    "qwen3a-mmproj": "qwen3-30b-a3b",
}
DRAFTS = (
    ("qwen3.6-27b-mtp", "--spec-type draft-mtp"),
    ("qwen3.6-35b-a3b-mtp", "--spec-type draft-mtp -ncmoe 2"),
    ("glm-4.5-air", "--spec-type draft-mtp"),
    ("qwen3.5-27b", "-md {zoo}/qwen3.6-27b-mtp-file.gguf"),
    ("qwen3-32b", "-md {zoo}/qwen3-0.6b.gguf --spec-type draft-simple"),
    ("qwen3.5-27b", "-md {zoo}/qwen3.5-27b-dflash.gguf"),
    ("qwen3.5-27b", "-md {zoo}/qwen3.5-27b-dspark.gguf"),
    ("llama-3.1-8b", "-md {zoo}/llama-3.1-8b-eagle3.gguf"),
    ("gemma-4-26b-a4b", "-md {zoo}/gemma-4-26b-a4b-assistant.gguf"),
)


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


def addon_cases(names, build):
    """Each projector and draft: on one card, and on two with a larger -ub and a q8_0 cache."""
    cards = itertools.cycle(CARDS.get(build, CUDA_CARDS))
    lines = [
        (model, f"--mmproj {{zoo}}/{name}.gguf", "image") for name, model in PROJECTORS.items()
    ]
    lines += [(model, flags, "reply") for model, flags in DRAFTS]
    for (model, flags, workload), card in zip(lines, cards, strict=False):
        for more, count in (("-ub 512", 1), ("-ub 2048 -ctk q8_0 -ctv q8_0 -ts 1,1", 2)):
            if model in names:
                line = f"{flags} -c 32768 {more} {NO_HOST_CACHES}"
                yield gauntlet.Case(model, model, line, [card] * count, build, workload=workload)


def planned_less_peak(cases):
    """The difference on each card of each case, and whether all cases held."""
    errors, all_held = [], True
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            result = gauntlet.run(case, " ".join(support.LLAMAFIT), support.ZOO, Path(folder))
        flags = case.flags.removesuffix(NO_HOST_CACHES).replace("{zoo}/", "")
        label = f"{case.model:<22}{flags:<40}{case.gpus[0].split(':')[0][:24]:<26}"
        if result.outcome != "held":
            print(f"{label}{result.outcome}", flush=True)
            all_held = False
            continue
        pairs = list(zip(result.planned_mib, result.peak_mib, strict=True))
        sizes = (
            f"planned {planned} MiB, peak {peak}: {planned - peak:+}" for planned, peak in pairs
        )
        print(f"{label}{'; '.join(sizes)}", flush=True)
        errors += [planned - peak for planned, peak in pairs]
    print(
        f"{len(errors)} cards: planned less peak is from {min(errors):+} to {max(errors):+} MiB, "
        f"with a median of {statistics.median(errors):+.0f}"
    )
    return errors, all_held


def report(names, build):
    """Return True if any case failed."""
    errors, all_held = planned_less_peak(cases(names, build))
    return not all_held or min(errors) < -MOST_UNDER_MIB


def report_addons(names, build):
    """Return True if any case with a projector or a draft failed."""
    errors, all_held = planned_less_peak(addon_cases(names, build))
    return not all_held or min(errors) < 0 or max(errors) > MOST_OVER_MIB
