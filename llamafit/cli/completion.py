"""`llamafit completion`: the script that a shell sources, and the answers that it asks for."""

from typing import Annotated, Literal

import typer
from typer.completion import completion_init, get_completion_script, shell_complete

from llamafit.cli.app import COMPLETE_VARIABLE
from llamafit.cli.output_file import OutputFile, write_output

app = typer.Typer()


@app.command()
def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="bash|zsh|fish")],
    output: OutputFile = None,
) -> None:
    """Print a completion script for a shell."""
    script = get_completion_script(
        prog_name="llamafit", complete_var=COMPLETE_VARIABLE, shell=shell
    )
    script = script.replace(" --no-files", "")  # fish would not complete a model's path
    write_output(f"{script}\n", output)


def complete(app: typer.Typer, instruction: str) -> int:
    if instruction.endswith("_complete"):  # from a script that release 0.1.0 printed
        return 0
    completion_init()
    group = typer.main.get_command(app)
    return shell_complete(group, {}, "llamafit", COMPLETE_VARIABLE, instruction)
