"""`llamafit flags`: the server's arguments, one per line."""

from llamafit.cli import output
from llamafit.cli.job import read_job
from llamafit.cli.planning import make_outcome
from llamafit.errors import InputError
from llamafit.model.sources import open_files


def run(words: list[str]) -> int:
    job = read_job("flags", words)
    job.require_plannable()
    with output.refusals_as_json(job):
        outcome = make_outcome(job, open_files(job.request))
    if unset := outcome.command.unset:
        outcome.warnings.append(f"Run the server without {', '.join(unset)} in its environment.")
    status = output.conclude(job, outcome, table=False)
    if not (status or job.options.json or job.options.dry_run):
        arguments = outcome.command.argv(secrets=True)[1:]
        if any("\n" in argument for argument in arguments):
            raise InputError("an argument has a line break, so it cannot be one line. Use --json.")
        output.print_lines(arguments)
    return status
