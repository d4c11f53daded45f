"""Lines that place their own layers, on simulated cards that they only just fit or just miss.

Each line first runs with no launcher on a huge card, which gives its true peak. Then llamafit
starts it on cards of that size and a little more or less.

python -m benchmarks.tight_lines [--llamafit COMMAND] [NAME...]
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests import support
from tests.lab import gauntlet

HUGE_MIB = 100_000
SPARE_MIB = (128, 8, -128)
PROJECTOR = support.zoo("gemma-3-12b-mmproj")
LINES = {
    "dense": ("llama-3.1-8b", "-ngl 99 -c 16384", "fill"),
    "some-layers": ("llama-3.1-8b", "-ngl 24 -c 4096", "fill"),
    "q8-cache": ("qwen3.5-27b", "-ngl 99 -c 16384 -np 1 -fa on -ctk q8_0 -ctv q8_0", "fill"),
    "experts": ("qwen3-30b-a3b", "-ngl 99 --n-cpu-moe 24 -c 8192", "fill"),
    "projector": ("gemma-3-12b", f"-ngl 99 -c 8192 -np 1 --mmproj {PROJECTOR}", "image"),
}
CHANGES = ("--no-mmproj-offload", "-ot", "--n-cpu-moe", "--cpu-moe", "-ub", "-ctk")


def on_card(case, size_mib):
    return replace(case, gpus=[f"RTX 4090:{size_mib}:8.9:late=256"])


def run(case, launcher):
    """The result, and the JSON of the plan."""
    with tempfile.TemporaryDirectory() as folder:
        result = gauntlet.run(case, launcher, support.ZOO, Path(folder))
        (log,) = Path(folder).glob("*.log")
        return result, gauntlet.printed_plan(log.read_text(errors="replace"))


def changes(plan):
    """The flags with which the plan saves memory at the cost of speed or quality."""
    added = {decision["flag"]: decision["value"] for decision in plan["decisions"]}
    if added.get("-ctk") == "f16":
        del added["-ctk"]
    if int(added.get("-ub") or 0) > 512:
        del added["-ub"]
    return [flag for flag in CHANGES if flag in added]


def report(name, launcher):
    """Whether the line is left alone wherever it fits, and memory holds wherever it is changed."""
    model, flags, workload = LINES[name]
    case = gauntlet.Case(name, model, f"{flags} --cache-ram 0", build="debian", workload=workload)
    stock, _ = run(on_card(case, HUGE_MIB), None)
    peak_mib = HUGE_MIB - stock.least_free_mib[0]
    _, plan = run(
        replace(on_card(case, HUGE_MIB), workload="none", flags=f"{case.flags} -ub 512"), launcher
    )
    card = plan["pools"][0]
    planned_mib = HUGE_MIB - (card["available"] - card["planned"]) // gauntlet.MIB
    print(
        f"{name}: true peak {peak_mib} MiB, estimate {planned_mib - peak_mib:+}, "
        f"margin {card['margin'] // gauntlet.MIB}"
    )
    is_good = True
    for spare_mib in SPARE_MIB:
        result, plan = run(on_card(case, peak_mib + spare_mib), launcher)
        changed = changes(plan)
        print(f"  {spare_mib:+4} MiB: {result.outcome}, {' '.join(changed) or 'as written'}")
        is_good &= result.outcome == "held" and not (changed and spare_mib > 0)
    return is_good


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LINES))
    parser.add_argument("--llamafit", default=" ".join(support.LLAMAFIT))
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    good = [name for name in args.names if report(name, args.llamafit)]
    print(f"{len(good)} of {len(args.names)} lines are left alone wherever they fit")


if __name__ == "__main__":
    main()
