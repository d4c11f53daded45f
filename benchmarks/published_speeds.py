"""The speed estimate against published runs: python -m benchmarks.published_speeds

Each group of runs is predicted by constants that were fitted without it.
"""

import argparse
import math
import pprint
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.speeds import comparisons, fitting
from benchmarks.speeds.runs import PHASES, all_runs, points_of
from llamafit.hardware import catalogue
from llamafit.speed import fitted
from llamafit.speed.constants import FITTED, constants_from

HEADER = '''"""Written by `python -m benchmarks.published_speeds --write`. See constants.py."""'''
COLUMNS = f"{'runs':>5}{'median':>8}{'90%':>8}{'bias':>8}"
HELD_OUT = {
    "group": lambda run: run.get("same_machine", run["group"]),
    "gpu": lambda run: catalogue.recognise(run["gpus"][0]).name,
}


def all_points():
    points = [point for run in all_runs() for point in points_of(run)]
    for comparison in comparisons.all_comparisons():
        for run in comparison["runs"]:
            points += comparisons.points_of(comparison, run)
    return points


def log_errors(values, points):
    constants = constants_from(values)
    return [point.log_error(constants) for point in points]


def held_out_errors(fit, slopes, key):
    """For each point, by a fit from the starting values that saw nothing of the same key."""
    keys = np.array([key(point.run) for point in fit.points])
    errors = np.zeros(len(keys))
    for name in dict.fromkeys(keys):
        errors[keys == name] = fit.residuals(fit.solve(keys != name, slopes))[keys == name]
    return errors


def summary(points, errors, phase):
    signed = [math.expm1(e) for p, e in zip(points, errors, strict=True) if p.phase == phase]
    sizes = sorted(map(abs, signed))
    if not sizes:
        return " " * len(COLUMNS)
    ninth_decile = sizes[math.ceil(0.9 * len(sizes)) - 1]
    median, bias = statistics.median(sizes), statistics.median(signed)
    return f"{len(sizes):>5}{median:>8.1%}{ninth_decile:>8.0%}{bias:>+8.1%}"


def show(label, points, errors, keep=lambda point: True):
    chosen = [index for index, point in enumerate(points) if keep(point)]
    points, errors = [points[i] for i in chosen], [errors[i] for i in chosen]
    print(f"{label:<36}" + "   ".join(summary(points, errors, phase) for phase in PHASES))


def is_experts_run_in_ram(point):
    return point.spills and "flags" in point.run and not point.config.settings.moe_cache_mib


def write_constants(shifts):
    values = pprint.pformat(fitting.as_values(shifts, digits=3), sort_dicts=False)
    Path(fitted.__file__).write_text(f"{HEADER}\n\nVALUES = {values}\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", fitted.__file__], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="fit to all runs, and keep the result")
    parser.add_argument("--hold-out", choices=HELD_OUT, default="group", help="what a fit omits")
    options = parser.parse_args()

    runs, points = all_runs(), all_points()
    fit, everything = fitting.Fit(points, log_errors), np.ones(len(points))
    slopes = fit.slopes(np.zeros(len(fitting.STARTS)))
    if options.write:
        write_constants(fit.solve(everything, fit.slopes(fit.solve(everything, slopes))))
        return

    errors = held_out_errors(fit, slopes, HELD_OUT[options.hold_out])
    print(f"{'':<36}{'Generation':>29}   {'Prompts':>29}")
    print(f"{'':<36}{COLUMNS}   {COLUMNS}")
    for group in dict.fromkeys(point.run["group"] for point in points):
        show(group, points, errors, lambda point, group=group: point.run["group"] == group)
    print()
    show(f"All, each {options.hold_out} held out", points, errors)
    show("  with weights in RAM", points, errors, lambda point: point.spills)
    show("    experts' flags, no expert cache", points, errors, is_experts_run_in_ram)
    show("  at depth", points, errors, lambda point: point.turn.depth)
    show("  on several cards", points, errors, lambda point: len(point.run["gpus"]) > 1)
    show("All, by the starting values", points, fit.residuals(np.zeros(len(fitting.STARTS))))
    show("All, by the constants in use", points, [point.log_error(FITTED) for point in points])
    print(
        f"{sum(not run['gpus'] for run in runs)} of {len(runs)} runs name no GPU and are left out."
    )


if __name__ == "__main__":
    main()
