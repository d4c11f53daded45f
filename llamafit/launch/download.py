"""Gets a hub model's files, unless its header already shows that it cannot fit."""

from llamafit.launch.job import Job
from llamafit.launch.obstacles import with_obstacles
from llamafit.launch.planning import PlannedLaunch, plan_inputs, with_command
from llamafit.model.hub_files import hub_settings
from llamafit.model.sources import ModelFiles, open_files
from llamafit.planner.decide import solve


def fetch(job: Job) -> ModelFiles | PlannedLaunch:
    """The files, downloaded if need be; or the refusal that makes the download pointless."""
    job.require_plannable()
    files = open_files(job.request, job.environment)
    if not files.missing or job.options.dry_run:
        return files
    plan = solve(plan_inputs(job, files))
    if not plan.fits and not job.options.force:
        return with_command(job, files.paths, with_obstacles(job, plan))
    from llamafit.model import hub  # slow to import

    settings = hub_settings(job.request.hub, job.environment)
    hub.check_disk(files.missing, settings)
    hub.download(files.missing, settings, job.options.quiet)
    return open_files(job.request, job.environment)
