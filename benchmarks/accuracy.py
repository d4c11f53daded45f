"""Our sizes against llama-server's own: python -m benchmarks.accuracy [--build B] [MODEL...]

On a CUDA build, sizes without a probe are held against the probe's table. On the Vulkan and ROCm
builds, each plan is held against the peak of a server whose context is filled.
"""

import argparse
import itertools
import os
import statistics
import sys
from typing import NamedTuple

import llamafit
from benchmarks import peaks
from llamafit.llamacpp import probe
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.build import read_server
from llamafit.planner.choices import can_quantize
from llamafit.units import MIB
from tests import support

CARD = "Simulated:900000:8.9"
CONTEXTS = (4096, 32768, 131072)
NOT_MODELS = ("lora", "mmproj", "-of-", "mtp-file", "assistant", "dflash", "dspark", "eagle3")
# The CUDA build of January cannot load these.
NEED_THE_NEWEST = ("gemma4", "qwen35", "qwen35moe", "deepseek4", "qwen4exp", "glm5-next")


class Sample(NamedTuple):
    case: str
    place: str
    kind: str
    ours_mib: float
    theirs_mib: int  # rounded down

    @property
    def error_mib(self):
        difference = self.ours_mib - self.theirs_mib
        return difference if difference < 0 else max(difference - 1, 0)

    @property
    def passes(self):
        if self.kind == "compute":
            return self.error_mib >= -32
        return abs(self.error_mib) <= max(1, self.theirs_mib * 0.002)


def compare(path, build, flags):
    """Every item of one set of flags. The probe maps nothing and counts every table as loaded."""
    server, words = read_server(support.server(build), os.environ), flags.split()
    if server.capabilities.has("--no-mmap"):
        words.append("--no-mmap")
    else:
        words += ["--load-mode", "none", "--lazy-mode", "off"]
    plan = llamafit.plan(path, words, server=server.path, ram="2T", no_probe=True)
    items = [item for pool in plan.to_dict()["pools"] for item in pool["items"]]
    arguments = support.arguments(plan.argv[1:], server.capabilities)
    measured = probe.measure(server, [path], arguments, [CARD])
    # With no GPU in use, the BLAS backend reports the CPU's compute buffer a second time.
    twice = measured.rows.keys() == {HOST} and "BLAS" in server.list_devices(None, {})
    case = f"{os.path.basename(path)} {flags}"
    for place, row in measured.rows.items():
        for kind, ours, theirs in (
            ("weights", ["weights"], row.model_bytes),
            ("cache", ["kv", "recurrent"], row.context_bytes),
            ("compute", ["compute"], row.compute_bytes // (2 if twice else 1)),
        ):
            size = sum(i["bytes"] for i in items if i["place"] == place and i["kind"] in ours)
            yield Sample(case, place, kind, size / MIB, theirs // MIB)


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
    args = parser.parse_args()
    names = args.names or sorted(path.stem for path in support.ZOO.glob("*.gguf"))
    models = [name for name in names if not any(word in name for word in NOT_MODELS)]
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
