"""The gains of llamafit's offers against published ones: python -m benchmarks.published_gains

A gain is the speed with MTP, -sm tensor or the expert cache, over that of the same machine without
it. Each is estimated by constants that were fitted without any run of that machine.
"""

import math
import statistics
import sys

import numpy as np

from benchmarks.published_speeds import HELD_OUT, all_points, held_out_errors, log_errors
from benchmarks.speeds import fitting

MEDIAN_AIM, WORST_AIM = 0.2, 0.35


def changes_of(point):
    """What the run has of the things that llamafit offers."""
    config = point.config
    return [
        *([f"MTP {config.speculation.tokens}"] if config.speculation else []),
        *(["-sm tensor"] if config.split_mode == "tensor" else []),
        *([f"cache {config.settings.moe_cache_mib}"] if config.settings.moe_cache_mib else []),
    ]


def pairs(points):
    """The index of each run that has such a change, after that of the first like run without."""
    baselines = {}
    for index, point in enumerate(points):
        key = point.sweep, point.turn
        if not changes_of(point):
            baselines.setdefault(key, index)
        elif key in baselines:
            yield baselines[key], index


def main():
    points = all_points()
    fit = fitting.Fit(points, log_errors)
    errors = held_out_errors(fit, fit.slopes(np.zeros(len(fitting.STARTS))), HELD_OUT["group"])
    sizes = {"generation": [], "prompt": []}
    print(f"{'':<62}{'published':>10}{'estimated':>10}{'error':>7}")
    for before, after in pairs(points):
        point = points[after]
        published = point.published_tps / points[before].published_tps
        error = math.expm1(errors[after] - errors[before])
        sizes[point.phase].append(abs(error))
        label = f"{point.run['group']:<22}{point.phase:<12}{', '.join(changes_of(point))}"
        print(f"{label:<62}{published:>10.2f}{published * (1 + error):>10.2f}{error:>+7.0%}")
    for phase, found in sizes.items():
        median, worst = statistics.median(found), max(found)
        print(f"{phase}: {len(found)} gains, a median error of {median:.1%}, at most {worst:.1%}")
    replies = sizes["generation"]
    return 0 if statistics.median(replies) <= MEDIAN_AIM and max(replies) < WORST_AIM else 1


if __name__ == "__main__":
    sys.exit(main())
