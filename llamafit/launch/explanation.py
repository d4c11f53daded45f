"""`llamafit explain`: a plan, and the other plans that it is shown beside."""

from typing import NamedTuple

from llamafit.launch.job import Job
from llamafit.launch.offers import OfferedCommand, offered_commands
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.suggestions import Suggestion, suggestions
from llamafit.planner.alternatives import ContextGrid, grid
from llamafit.planner.outlook import Outlook, outlook


class Explanation(NamedTuple):
    planned: PlannedLaunch
    grid: ContextGrid
    outlook: Outlook
    suggestions: list[Suggestion]
    offers: list[OfferedCommand]


def explanation_of(job: Job, planned: PlannedLaunch) -> Explanation:
    plan = planned.plan
    return Explanation(
        planned,
        grid(plan),
        outlook(plan),
        suggestions(job, plan, "explain"),
        offered_commands(job, plan, "explain"),
    )
