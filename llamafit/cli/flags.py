"""`llamafit flags`: the server's arguments, one per line."""

from llamafit.cli import output
from llamafit.cli.job import read_job
from llamafit.cli.planning import make_outcome
from llamafit.errors import DoesNotFitError, InputError
from llamafit.model.sources import open_files
from llamafit.report.as_json import print_json


def run(words: list[str]) -> int:
    job = read_job("flags", words)
    job.require_plannable()
    with output.refusals_as_json(job):
        outcome = make_outcome(job, open_files(job.request))
    if job.options.json:
        print_json(output.json_of(job, outcome))
    if unset := outcome.command.unset:
        outcome.warnings.append(f"Run the server without {', '.join(unset)} in its environment.")
    output.announce(job, outcome, table=False)
    if not output.may_start(job, outcome):
        return DoesNotFitError.status
    if not job.options.json:
        arguments = outcome.command.argv(secrets=True)[1:]
        if any("\n" in argument for argument in arguments):
            raise InputError("an argument has a line break, so it cannot be one line. Use --json.")
        output.print_lines(arguments)
    return 0
