"""Gives a Typer command llamafit's options, and keeps llama-server's words away from Typer.

Typer never sees the whole line: it would read -ncmoe as -n -c, and `--alias --json` as two options.
"""

import logging
import os
import sys
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar

import typer
from typer.core import TyperCommand, TyperOption

from llamafit.errors import InputError
from llamafit.launch.job import Job, ServerSearch, job_for_line, search_machine_file, search_server
from llamafit.llamacpp.arguments import SplitLine, split_line
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.secrets import without_typed_keys
from llamafit.measure import profile
from llamafit.options import OPTIONS, Option, Options, make_options
from llamafit.shell import expand_home, expand_wildcards
from llamafit.text import printable

Function = TypeVar("Function", bound=Callable[..., int])

MODEL_USAGE = "MODEL [LLAMA-SERVER FLAGS]"
BY_NAME = {option.name: option for option in OPTIONS}
ARITIES = {o.name: 1 if o.metavar else 0 for o in OPTIONS} | {"--help": 0, "-h": 0}
_MODEL_EPILOG = (
    "MODEL is a GGUF file, a URL, or a name that `llamafit list` shows; -m and -hf REPO[:QUANT] "
    "work too. In serve, explain and flags, --models-dir or --models-preset plans a router. "
    "Every flag that is not listed here goes to llama-server, and the plan is solved around it. "
    "Each option has a variable, such as LLAMAFIT_RAM for --ram."
)


def job_command(
    app: typer.Typer,
    usage: str = MODEL_USAGE,
    unlisted: Collection[str] = (),
    starts_server: bool = False,
    needs_server: bool = False,
    name: str | None = None,
) -> Callable[[Function], Function]:
    """Registers a command that finds its `Job` with `job_of`.

    The `unlisted` options do nothing in it. They are accepted, and left out of its help.
    """

    class Command(JobCommand):
        pass

    Command.usage, Command.unlisted = usage, unlisted
    Command.starts_server, Command.needs_server = starts_server, starts_server or needs_server
    return app.command(name, cls=Command, epilog=_MODEL_EPILOG if "MODEL" in usage else None)


def job_of(context: typer.Context) -> Job:
    job: Job = context.obj
    return job


def paths_of(context: typer.Context) -> list[str]:
    """The plain words of a command whose usage has PATH in place of MODEL."""
    return list(context.meta["paths"])


def _with_wildcards_expanded(line: SplitLine) -> SplitLine:
    """As a POSIX shell would leave it: after -m, every further match is a word of its own."""
    loose = [path for word in line.loose for path in expand_wildcards(word)]
    server: list[tuple[str, ...]] = []
    for name, *values in line.server:
        if name in ("-m", "--model") and values:
            first, *others = expand_wildcards(values[0])
            server.append((name, first))
            loose += others
        else:
            server.append((name, *values))
    return line._replace(loose=loose, server=server)


class _TextOption(TyperOption):
    """Collects an option's texts, for its row of `OPTIONS` to read. A switch's text is 1 or 0."""

    def value_from_envvar(self, ctx: Any) -> list[str] | None:
        text = self.resolve_envvar_value(ctx)
        return [text] if text else None  # not cut at spaces, which a size or a name may have

    def make_metavar(self, ctx: Any) -> str:
        return self.metavar or ""


class JobCommand(TyperCommand):
    usage: ClassVar[str]
    unlisted: ClassVar[Collection[str]]
    starts_server: ClassVar[bool]  # so it takes no pretend machine, from a variable either
    needs_server: ClassVar[bool]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # So far these are the options in the command's own signature, which Typer reads itself.
        own = [param for param in self.params if isinstance(param, TyperOption)]
        self.arities = ARITIES | {name: 0 if p.is_flag else 1 for p in own for name in p.opts}
        self.options = [o for o in OPTIONS if not (self.starts_server and o.pretends)]
        for option in self.options:
            self.params.append(
                _TextOption(
                    param_decls=[option.field, option.name],
                    metavar=option.metavar,
                    help=option.help,
                    envvar=option.variable,
                    multiple=True,
                    hidden=option.name in self.unlisted,
                )
            )

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *self.usage.split()]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The line is split twice: only the server that it names knows which flags take a value."""
        if sys.platform == "win32":
            args = [expand_home(word) for word in args]
        own = split_line(args, self.arities, Capabilities()).own
        if ctx.resilient_parsing:  # for completion
            return super().parse_args(ctx, [])
        if ("--help",) in own or ("-h",) in own:
            return super().parse_args(ctx, ["--help"])
        environment = dict(os.environ)
        found = self._find_build(own, environment)
        line = split_line(args, self.arities, found.build)
        super().parse_args(ctx, [self._as_one_word(*group) for group in line.own])
        options = self._take_options(ctx, line.own)
        if options.debug:
            start_debug_log()
        line = _with_wildcards_expanded(line)
        if "--output" not in found.build.arities and any(g[0] == "--output" for g in line.server):
            raise InputError(
                "--output is for config, devices and completion. Redirect this command's output."
            )
        if "PATH" in self.usage:
            ctx.meta["paths"], line = line.loose, line._replace(loose=[])
        ctx.obj = job_for_line(line, options, found, environment, profile.load(), self.needs_server)
        return []

    def _find_build(self, own: list[tuple[str, ...]], environment: dict[str, str]) -> ServerSearch:
        typed = {group[0]: group[1] for group in own if group[1:]}
        machine_file = typed.get("--machine")
        if not typed.keys() & {"--machine", "--gpu", "--unified"}:
            machine_file = environment.get(BY_NAME["--machine"].variable)
        if machine_file and not self.starts_server:
            return search_machine_file(machine_file)
        path = typed.get("--server", environment.get(BY_NAME["--server"].variable))
        return search_server(path, environment)

    def _as_one_word(self, name: str, value: str | None = None) -> str:
        option = BY_NAME.get(name)
        if option is None:
            return name if value is None else f"{name}={value}"
        if option not in self.options and name == "--alone":
            raise InputError(
                "--alone ignores servers that still hold their memory, so it is for explain and "
                "flags. Stop those servers first, and leave it out."
            )
        if option not in self.options:
            raise InputError(
                f"{name} describes a pretend machine, for explain and flags. "
                "To limit a real one, use --vram and --ram."
            )
        if value is None and option.metavar:
            raise InputError(f"{name} needs a value: {option.metavar}.")
        return f"{name}={'1' if value is None else value}"

    def _take_options(self, ctx: Any, typed: list[tuple[str, ...]]) -> Options:
        given: dict[Option, list[str]] = {}
        inherited: dict[Option, list[str]] = {}
        for option in self.options:
            if texts := ctx.params.pop(option.field):
                from_variable = ctx.get_parameter_source(option.field).name == "ENVIRONMENT"
                (inherited if from_variable else given)[option] = texts
        return make_options(given, inherited, typed)


class _SafeFormatter(logging.Formatter):
    """A message may hold a model's name, or a word of the command line."""

    def format(self, record: logging.LogRecord) -> str:
        return f"debug: {printable(without_typed_keys(record.getMessage(), sys.argv))}"


def start_debug_log() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter())
    logger = logging.getLogger("llamafit")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)
