"""llamafit's plans against experts' flags: python -m benchmarks.experts

For each published comparison, llamafit gets the same model, machine and context, and no other
flag. The replies of its plan are compared with those of the expert's fastest run. llamafit's speeds
are estimates, so the expert's are taken twice: as published, and by the same estimate.
"""

import statistics
from collections import defaultdict

from benchmarks.speeds.comparisons import all_comparisons, inputs_of, points_of
from llamafit.advice.faster import estimate_offers, is_worth_offering
from llamafit.launch.unused_drafts import DraftFile
from llamafit.planner.decisions import solve
from llamafit.speed.constants import FITTED
from llamafit.speed.timer import TurnTimer
from tests import stored_builds

TIE = 1.1
BUILDS = {"current": "later", "11669": "debian"}


def reply_tps(plan, turn):
    return TurnTimer(plan.config, turn).estimate(plan.placement, plan.paged_share).generation_tps


def our_speeds(comparison, point):
    """By column: the default plan on each build, and the best of it and its offers."""
    draft = point.config.draft  # the expert's draft file lies beside the model
    drafts = [DraftFile(draft.model, "draft.gguf")] if draft else []
    for label, build in BUILDS.items():
        plan = solve(inputs_of(comparison, build=stored_builds.capabilities(build)))
        estimates = estimate_offers(plan, drafts)
        offered = [
            outcome.after for offer, outcome in estimates if is_worth_offering(offer, outcome)
        ]
        yield label, reply_tps(plan, point.turn) if plan.fits else 0
        yield f"{label}+offer", max(reply_tps(each, point.turn) for each in (plan, *offered))


def main():
    ratios = defaultdict(list)
    columns = [f"{label}{more}" for label in BUILDS for more in ("", "+offer")]
    print(f"{'Replies, tokens/s':<18}{'published':>10}{'estimated':>10}", end="")
    print("".join(f"{column:>15}" for column in columns))
    for comparison in all_comparisons():
        fastest = max(comparison["runs"], key=lambda run: run["decode_tps"])
        point = next(p for p in points_of(comparison, fastest) if p.phase == "generation")
        theirs = {"published": point.published_tps, "estimated": point.estimated_tps(FITTED)}
        ours = dict(our_speeds(comparison, point))
        print(f"{comparison['id']:<18}", *(f"{tps:>9.1f}" for tps in theirs.values()), end="")
        print("".join(f"{tps:>15.1f}" for tps in ours.values()))
        for against, their_tps in theirs.items():
            for column, tps in ours.items():
                ratios[against, column].append(tps / their_tps)
    print(f"\n{'':<42}{'wins':>6}{'ties':>6}{'losses':>8}{'median':>8}")
    for (against, column), found in ratios.items():
        wins, losses = sum(r > TIE for r in found), sum(r < 1 / TIE for r in found)
        counts = f"{wins:>6}{len(found) - wins - losses:>6}{losses:>8}"
        label = f"{column}, against the {against} speed"
        print(f"{label:<42}{counts}{statistics.median(found):>8.2f}")


if __name__ == "__main__":
    main()
