"""--help, --version and shell completion."""

import click
from click.shell_completion import get_completion_class

from llamafit import __version__
from llamafit.cli.options import options_of

_COMPLETE_VARIABLE = "_LLAMAFIT_COMPLETE"
_MODEL = "MODEL [LLAMA-SERVER FLAGS]"
_SUMMARIES = {
    "serve": (_MODEL, "Plan, print the table on stderr, and become llama-server."),
    "explain": (
        "[MODEL] [LLAMA-SERVER FLAGS]",
        "Show a plan with its reasons, or what is running.",
    ),
    "flags": (_MODEL, "Print the server's arguments, one per line."),
    "check": (_MODEL, "Start the plan, work it to its peak, compare, and stop."),
    "devices": ("", "Show the memory that llamafit sees."),
}
_EPILOG = (
    "MODEL is a GGUF file or a URL; -m and -hf REPO[:QUANT] work too. Every flag that is not "
    "listed here goes to llama-server, and the plan is solved around it. Each option has a "
    "variable, such as LLAMAFIT_RAM for --ram."
)


def _command(name: str) -> click.Command:
    arguments, summary = _SUMMARIES[name]
    parameters: list[click.Parameter] = [
        click.Option([o.name], metavar=o.metavar or None, is_flag=not o.metavar, help=o.help)
        for o in options_of(name)
    ]
    if arguments:
        parameters.append(click.Argument(["words"], nargs=-1, metavar=arguments, type=click.Path()))
    return click.Command(
        name,
        {"ignore_unknown_options": True},
        params=parameters,
        help=summary,
        short_help=summary,
        epilog=_EPILOG if arguments else None,
    )


@click.group(
    commands=[_command(name) for name in _SUMMARIES],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="llamafit %(version)s")
def llamafit() -> None:
    """Plans llama-server's memory for its whole life, then starts it."""


@llamafit.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a completion script for a shell."""
    if completer := get_completion_class(shell):
        click.echo(completer(llamafit, {}, "llamafit", _COMPLETE_VARIABLE).source())


def run(words: list[str]) -> int:
    llamafit.main(words, "llamafit", _COMPLETE_VARIABLE)
