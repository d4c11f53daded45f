"""A planned launch as a command of llama-bench or llama-cli."""

from dataclasses import replace

from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.server.command import argument_for
from llamafit.server.other_tools import find_tool, for_bench, for_cli


def for_tool(name: str, job: Job, planned: PlannedLaunch) -> PlannedLaunch:
    """`name` is `bench` or `cli`."""
    plan, command, warnings = planned
    tool = find_tool(f"llama-{name}", job.found.server)
    line = [*command.passed, *command.chosen]
    if name == "cli":
        arguments, left_out = for_cli(line, tool)
        # It would read the number of slots from the server's variable.
        slots = [a.variable for a in job.arguments if a.variable and a.key == "cache.slots"]
        unset = tuple(dict.fromkeys([*command.unset, *slots]))
    else:
        inherited = [a for a in job.arguments if a.variable and a.variable not in command.unset]
        has_load_mode = job.build.has("--load-mode")
        arguments, left_out = for_bench(inherited + line, plan.candidate.flash, tool, has_load_mode)
        unset = ()
        if job.options.turn:
            turn = plan.turn
            for flag, tokens in (("-p", turn.prompt), ("-n", turn.reply), ("-d", turn.depth)):
                arguments.append(argument_for(flag, str(tokens)))
    if left_out:
        names = ", ".join(dict.fromkeys(left_out))
        warnings = [*warnings, f"Left out, since llama-{name} has no such flag: {names}."]
    command = replace(
        command, program=(tool.program,), passed=tuple(arguments), chosen=(), unset=unset
    )
    return PlannedLaunch(plan, command, warnings)
