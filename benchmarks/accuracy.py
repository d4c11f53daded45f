"""Our sizes against llama-server's own: python -m benchmarks.accuracy [--build B] [MODEL...]

On a CUDA build, sizes without a probe are held against the probe's table. On the Vulkan and ROCm
builds, each plan is held against the peak of a server whose context is filled. With --addons,
so is each plan with a projector or a draft, on any of the late builds.
"""

import argparse
import itertools
import os
import statistics
import sys

from benchmarks import peaks
from llamafit.llamacpp.backends import HOST
from llamafit.planner.choices import can_quantize
from tests import support
from tests.memory.against_probe import CARD, compare

CONTEXTS = (4096, 32768, 131072)
NOT_MODELS = ("lora", "mmproj", "-of-", "mtp-file", "assistant", "dflash", "dspark", "eagle3")
# The CUDA build of January cannot load these.
NEED_THE_NEWEST = ("gemma4", "qwen35", "qwen35moe", "deepseek4", "qwen4exp", "glm5-next")


def samples(name, build):
    model = support.model(name)
    if build != "debian" and model.architecture in NEED_THE_NEWEST:
        return
    one_card = "--device CUDA0"
    offloads = [
        "-ngl 999 -ts 1,1",
        f"-ngl 999 {one_card}",
        f"-ngl {len(model.blocks) // 2} {one_card}",
    ]
    if model.experts:
        offloads.append(f"-ncmoe {len(model.blocks) // 2} {one_card}")
    kinds = ("f16", "q8_0") if can_quantize(support.inputs(name, support.machine(80))) else ("f16",)
    for context, kind, slots, offload in itertools.product(CONTEXTS, kinds, (1, 4), offloads):
        flags = (
            f"-c {context} -ub 512 -ctk {kind} -np {slots} {'-kvu' if slots > 1 else ''} {offload}"
        )
        yield from compare(support.zoo(name), build, flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="default: the whole zoo")
    parser.add_argument("--build", choices=["debian", "cuda-7880", *peaks.CARDS], default="debian")
    parser.add_argument("--addons", action="store_true", help="serve projectors and drafts")
    args = parser.parse_args()
    names = args.names or sorted(path.stem for path in support.ZOO.glob("*.gguf"))
    models = [name for name in names if not any(word in name for word in NOT_MODELS)]
    if args.addons:
        return peaks.report_addons(models, args.build)
    if args.build in peaks.CARDS:
        return peaks.report(models, args.build)
    if "SIMGPU_LEDGER" not in os.environ:
        command = [*support.on_cards(CARD, CARD), sys.executable, "-m", __spec__.name]
        os.execv(command[0], [*command, *sys.argv[1:]])
    found = [sample for name in models for sample in samples(name, args.build)]
    print(f"{len({sample.case for sample in found})} runs")
    for kind, on_host in itertools.product(("weights", "cache", "compute"), (False, True)):
        group = [
            s for s in found if s.kind == kind and (s.place == HOST) == on_host and s.theirs_mib
        ]
        errors = [sample.error_mib for sample in group] or [0]
        median = statistics.median([abs(s.error_mib) / s.theirs_mib for s in group] or [0])
        print(
            f"{kind:<8} {'host' if on_host else 'card':<5} median error {median:6.2%}, "
            f"from {min(errors):+.1f} to {max(errors):+.1f} MiB"
        )
    failures = [sample for sample in found if not sample.passes]
    for case, place, kind, ours, theirs in failures:
        print(f"OFF: {case}: {place} {kind} {ours:.1f} against {theirs} MiB")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
