"""Splits a command line into llamafit's options and llama-server's flags, and makes the `Job`.

Typer never sees the whole line: it would read -ncmoe as -n -c, and `--alias --json` as two options.
It gets only the options in a command's own signature. Those of `OPTIONS` are declared to it for
help and completion, and read by `make_options`, as they are for `llamafit.plan`.
"""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import typer

from llamafit.cli.help import GroupedHelp
from llamafit.errors import InputError
from llamafit.launch import profile
from llamafit.launch.job import (
    Job,
    ServerSearch,
    job_for_line,
    search_machine_file,
    search_server,
    unread_job,
)
from llamafit.launch.learning import learn_and_load_profile
from llamafit.llamacpp.argument_sources import FORCE_PASSES_IT_ON
from llamafit.llamacpp.build import is_named_as_server
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.command_line import SplitLine, split_line
from llamafit.llamacpp.secrets import without_typed_keys
from llamafit.options import OPTIONS, Option, Options, from_variables, make_options
from llamafit.shell import expand_home, expand_wildcards
from llamafit.text import printable

MODEL_USAGE = "MODEL [LLAMA-SERVER FLAGS]"
BY_NAME = {option.name: option for option in OPTIONS}
ARITIES = {o.name: 1 if o.metavar else 0 for o in OPTIONS} | {"--help": 0, "-h": 0}
_MODEL_EPILOG = (
    "MODEL is a GGUF file, a Hugging Face link, a section of models.ini, or another name that "
    "`llamafit list` shows; -m and -hf work too. `llamafit search` finds one. For several models, "
    "give serve, explain or flags --models-dir or --models-preset.\n\n"
    "Every flag that is not listed here goes to llama-server, and the plan is solved around it. "
    "Each option has a variable, such as LLAMAFIT_RAM for --ram."
)


@dataclass(frozen=True)
class JobCommand:
    """`function` takes the `Job`, then any plain words as `paths` or `words`, then options."""

    function: Callable[..., int]
    usage: str = MODEL_USAGE
    own_options: Mapping[str, int] = field(default_factory=dict)  # how many values each takes
    unlisted: Collection[str] = ()  # options that do nothing here: accepted, but not in the help
    starts_server: bool = False  # so it takes no pretend machine, from a variable either
    needs_server: bool = False
    passes_on: bool = False  # it can start or print a line that has no plan
    plans: bool = True  # or else it needs no llama-server, and none is run

    @property
    def options(self) -> list[Option]:
        return [option for option in OPTIONS if not (self.starts_server and option.pretends)]

    @property
    def _words_parameter(self) -> str | None:
        """The parameter that takes the plain words, where those are not the model."""
        parameters = inspect.signature(self.function).parameters
        return next((name for name in ("paths", "words") if name in parameters), None)

    def register(self, app: typer.Typer, name: str) -> None:
        parameters = inspect.signature(self.function).parameters.values()
        own = [
            parameter
            for parameter in parameters
            if parameter.name not in ("job", self._words_parameter)
        ]

        def invoke(context: typer.Context, **values: Any) -> int:
            job, words = self._read_job(*context.obj)
            values = {parameter.name: values[parameter.name] for parameter in own}
            if self._words_parameter:
                values[self._words_parameter] = words
            return self.function(job, **values)

        context = inspect.signature(invoke).parameters["context"]
        declared = [context, *own, *map(self._declare, self.options)]
        vars(invoke)["__signature__"] = inspect.Signature(declared)
        app.command(
            name,
            cls=GroupedHelp,
            help=self.function.__doc__,
            epilog=_MODEL_EPILOG if "MODEL" in self.usage else None,
            options_metavar=f"[OPTIONS] {self.usage}".strip(),
            # Completion does give Typer the whole line.
            context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
        )(invoke)

    def _declare(self, option: Option) -> inspect.Parameter:
        declared = typer.Option(
            None,
            option.name,
            metavar=option.metavar or None,
            help=option.help,
            hidden=option.name in self.unlisted,
        )
        kind = list[str] if option.metavar else bool
        return inspect.Parameter(
            option.field, inspect.Parameter.KEYWORD_ONLY, default=declared, annotation=kind
        )

    def split(self, words: list[str]) -> tuple[list[str], tuple[SplitLine, ServerSearch] | None]:
        """The words for Typer, and the rest of the line for its context's `obj`.

        The line is split twice, since only the server that it names knows which flags take a value.
        """
        if sys.platform == "win32":
            words = [expand_home(word) for word in words]
        arities = ARITIES | dict(self.own_options)
        own = split_line(words, arities, Capabilities()).own
        if ("--help",) in own or ("-h",) in own:
            return ["--help"], None
        found = self._find_build(own) if self.plans else ServerSearch()
        line = split_line(words, arities, found.build)
        for name, *value in line.own:
            if name in BY_NAME:
                self._check_option(BY_NAME[name], has_value=bool(value))
        return ["=".join(group) for group in line.own if group[0] not in BY_NAME], (line, found)

    def _find_build(self, own: list[tuple[str, ...]]) -> ServerSearch:
        typed = {group[0]: group[1] for group in own if group[1:]}
        machine_file = typed.get("--machine")
        if not typed.keys() & {"--machine", "--gpu", "--unified"}:
            machine_file = os.environ.get(BY_NAME["--machine"].variable)
        if machine_file and not self.starts_server:
            return search_machine_file(machine_file)
        path = typed.get("--server", os.environ.get(BY_NAME["--server"].variable))
        return search_server(path, dict(os.environ))

    def _check_option(self, option: Option, has_value: bool) -> None:
        if option not in self.options and option.name == "--alone":
            raise InputError(
                "--alone ignores servers that still hold their memory, so it is for explain and "
                "flags. Stop those servers first, and leave it out."
            )
        if option not in self.options:
            raise InputError(
                f"{option.name} describes a pretend machine, for explain and flags. "
                "To limit a real one, use --vram and --ram."
            )
        if option.metavar and not has_value:
            raise InputError(f"{option.name} needs a value: {option.metavar}.")

    def _read_job(self, line: SplitLine, found: ServerSearch) -> tuple[Job, list[str]]:
        environment = dict(os.environ)
        given: dict[Option, list[str]] = {}
        for option in self.options:
            if texts := [
                text[0] if text else "1" for name, *text in line.own if name == option.name
            ]:
                given[option] = texts
        options = make_options(given, from_variables(self.options, given, environment), line.own)
        if options.debug:
            start_debug_log()
        if self.passes_on and found.unknown_fork:
            return unread_job(line, options, found, environment, found.unknown_fork.why), []
        is_link = is_named_as_server(sys.argv[0])
        try:
            job, paths = self._understand(line, options, found, environment)
        except InputError as error:
            if not (is_link and found.server):
                raise
            why = str(error).removesuffix(FORCE_PASSES_IT_ON)
            job, paths = unread_job(line, options, found, environment, why), []
        return replace(job, is_link=is_link), paths

    def _understand(
        self, line: SplitLine, options: Options, found: ServerSearch, environment: dict[str, str]
    ) -> tuple[Job, list[str]]:
        line, paths = _expand_model_paths(line), list[str]()
        if "--output" not in found.build.arities and any(g[0] == "--output" for g in line.server):
            raise InputError(
                "--output is for config, devices and completion. Redirect this command's output."
            )
        if self._words_parameter:
            line, paths = line._replace(loose=[]), line.loose
        needs_server = self.starts_server or self.needs_server
        learnt = learn_and_load_profile(options) if self.plans else profile.load()
        return job_for_line(line, options, found, environment, learnt, needs_server), paths


def _expand_model_paths(line: SplitLine) -> SplitLine:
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
