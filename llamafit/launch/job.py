"""The job that every command starts from: the settings, llamafit's options and the server found."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from llamafit.errors import CannotPlanError, InputError, ServerError
from llamafit.hardware.detect import apply_options_to_described, detect
from llamafit.hardware.machine import Machine
from llamafit.hardware.machine_file import MachineFile, read_machine_file
from llamafit.hardware.measurements import LoadedProfile
from llamafit.launch.links import resolve_links
from llamafit.launch.named_models import find_named_model, section_flags
from llamafit.launch.names import may_be_name, resolve_model_name
from llamafit.launch.record import launches
from llamafit.launch.typos import require_known_flags
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp.argument_sources import read_arguments, unread_arguments
from llamafit.llamacpp.arguments import Argument, parse_flags, to_settings
from llamafit.llamacpp.build import (
    Server,
    UnknownForkError,
    find_server,
    is_llama_program,
    read_server,
)
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.command import words_of_changes
from llamafit.llamacpp.command_line import PRINT_AND_EXIT_FLAGS, SplitLine, is_preset, split_line
from llamafit.llamacpp.install import how_to_get
from llamafit.llamacpp.newest_build import NEWEST_NUMBER, newest_build
from llamafit.llamacpp.router import ListedModel
from llamafit.llamacpp.settings import BY_FLAG, ROUTER_SETTINGS, Changes, Settings
from llamafit.options import Options
from llamafit.units import format_size

log = logging.getLogger(__name__)


class ServerSearch(NamedTuple):
    """The result of looking for llama-server: a server, an error, or neither if there is none."""

    server: Server | None = None
    error: ServerError | None = None  # raised later, so that a wrong model is reported first
    described: MachineFile | None = None  # from --machine, which replaces the search

    @property
    def build(self) -> Capabilities:
        if self.described and self.described.build:
            return self.described.build
        return self.server.capabilities if self.server else newest_build()

    @property
    def assumes_build(self) -> bool:
        """True if there is no llama-server to ask, so that `build` is the newest known one."""
        return not (self.server or (self.described and self.described.build))

    @property
    def program(self) -> tuple[str, ...]:
        source = self.described or self.server or self.unknown_fork
        return source.program if source else ("llama-server",)

    @property
    def has_program(self) -> bool:
        return bool(self.server or self.unknown_fork)

    @property
    def unknown_fork(self) -> UnknownForkError | None:
        return self.error if isinstance(self.error, UnknownForkError) else None

    def accepts(self, argument: Argument) -> bool:
        """True if the server takes a value that llamafit does not know, as a fork may."""
        if not self.server or argument.setting is Settings.rpc:  # the server would connect to it
            return False
        return self.server.accepts(argument.words)


@dataclass(frozen=True)
class Job:
    options: Options
    # llama-server's arguments, from config files, variables and the command line.
    arguments: Sequence[Argument]
    settings: Settings
    found: ServerSearch
    environment: Mapping[str, str] = field(repr=False)
    profile: LoadedProfile = LoadedProfile()
    needs_server: bool = False  # `explain` works without a server
    is_link: bool = False  # started as `llama-server`, by a tool that cannot add our options
    may_hide_cards: bool = True  # not if the caller takes the arguments and sets no variables
    serves_only_sections: bool = False  # a router of models.ini, which leaves the hub's cache out
    why_unread: str | None = None  # if set, `arguments` are as typed, and `settings` is empty

    @property
    def build(self) -> Capabilities:
        return self.found.build

    @property
    def names_model(self) -> bool:
        return bool(self.settings.model or self.settings.model_url or self.settings.hf_repo)

    @property
    def names_router(self) -> bool:
        return any(
            argument.setting in (Settings.models_dir, Settings.models_preset)
            for argument in self.arguments
        )

    @property
    def only_prints(self) -> bool:
        """True if the server would only print something and exit, as for --version."""
        return any(name in PRINT_AND_EXIT_FLAGS for a in self.arguments for name in a.words[:1])

    @property
    def line_arguments(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.origin == "line"]

    def without_force(self) -> "Job":
        return replace(self, options=replace(self.options, force=False))

    def without_probe(self) -> "Job":
        return replace(self, options=replace(self.options, no_probe=True))

    def with_arguments(self, arguments: Sequence[Argument]) -> "Job":
        """Return the job with these arguments, and the settings that follow from them."""
        settings = to_settings(arguments, self.options.gpu_only, self.build)
        return replace(self, arguments=arguments, settings=settings)

    def change_settings(self, changes: Changes) -> "Job":
        """Return the job as if the user had given these settings too. None removes a setting."""
        kept = [argument for argument in self.arguments if argument.setting not in changes]
        added = parse_flags(words_of_changes(changes), self.build)
        return replace(self, arguments=[*kept, *added], settings=self.settings.changed(changes))

    def server(self) -> Server:
        if not self.found.server:
            raise self.found.error or ServerError(f"no llama-server on PATH. {how_to_get()}")
        return self.found.server

    @property
    def server_path(self) -> str:
        return self.server().path

    def list_devices(self, variables: Mapping[str, str]) -> str:
        return self.server().list_devices(self.settings.rpc, variables)

    def log_backends(self, unset: str = "") -> str:
        return self.server().log_backends(unset)

    def machine(self) -> Machine:
        machine = self._find_machine()
        _log_detected(self.found, machine)
        warnings = [*machine.warnings, *self._server_warnings()]
        return structs.replace(machine, warnings=tuple(warnings))

    def _server_warnings(self) -> Iterator[str]:
        if self.found.assumes_build:
            text = f"No llama-server was found, so this is for llama.cpp's build {NEWEST_NUMBER}."
            yield text if self.options.pretend else f"{text} {how_to_get()}"
        if self.found.described and any(words[0] == "--server" for words in self.options.typed):
            yield "--server is ignored, since the --machine file describes the build too."

    def _find_machine(self) -> Machine:
        """Detects the machine, or reads it from --machine.

        `explain` and pretend hardware work without a server, but a broken server is an error."""
        if self.found.described:
            return apply_options_to_described(
                self.found.described.machine, self.options, self.settings
            )
        is_absent = not self.found.server and not self.found.error
        skips_server = is_absent and (self.options.pretend or not self.needs_server)
        if not skips_server:
            self.server()  # raises if there is none
        lister = None if skips_server else self
        return detect(self.options, self.settings, lister, self.environment, self.profile, launches)

    def machine_file(self) -> MachineFile:
        """Everything that planning needs to know about the machine and its build."""
        if self.found.described:
            return replace(self.found.described, machine=self.machine())
        server = self.found.server
        is_llama = server is not None and is_llama_program(server.path)
        return MachineFile(self.machine(), server.capabilities if server else None, is_llama)

    def why_unplannable(self) -> str | None:
        """What llamafit does not understand in a line that the server may run."""
        for argument in self.arguments:
            name = argument.words[0] if argument.words else ""
            if is_preset(name):
                return f"{name} is a built-in preset, which does not say what it loads"
            if argument.problem:
                return f"llamafit cannot read a value ({argument.problem.rstrip('.')})"
            if argument.setting is Settings.docker_repo:
                return f"{name} names a model that only llama-server can fetch"
        return self.why_unread

    def require_plannable(self) -> None:
        if why := self.why_unplannable():
            raise CannotPlanError(why)
        if not self.names_model and self.names_router:
            raise InputError(
                "cannot plan: this is a router's line, which only serve, explain and flags take. "
                "Name a GGUF file or -hf REPO."
            )
        if not self.names_model:
            raise InputError(
                "no model is named. Give a GGUF file, -hf REPO, or a name that `llamafit list` "
                "shows. `llamafit search` finds one."
            )


def read_job(
    words: Sequence[str], options: Options, environment: Mapping[str, str], profile: LoadedProfile
) -> Job:
    """Builds a job. `words` has llama-server's flags and the model, but no llamafit options."""
    if options.machine:
        found = search_machine_file(options.machine)
    else:
        found = search_server(options.server, environment)
    return job_for_line(split_line(words, {}, found.build), options, found, environment, profile)


def job_for_line(
    line: SplitLine,
    options: Options,
    found: ServerSearch,
    environment: Mapping[str, str],
    profile: LoadedProfile,
    needs_server: bool = False,
) -> Job:
    if not options.force:
        require_known_flags(line, found.server)

    def read(line: SplitLine) -> list[Argument]:
        return read_arguments(
            line, found.build, environment, lambda value: options.force or found.accepts(value)
        )

    arguments = read(line)
    name = _local_model(arguments, found.build)
    if name and (
        named := find_named_model(name, arguments, found.build, found.server, environment)
    ):
        line, options = _line_for_section(line, *named, arguments, options)
        arguments = read(line)
    arguments = resolve_model(arguments, found.build, environment)
    settings = to_settings(arguments, options.gpu_only, found.build)
    return Job(options, arguments, settings, found, environment, profile, needs_server)


def _local_model(arguments: Sequence[Argument], build: Capabilities) -> str | None:
    """Return the value of -m, unless that is only a file's name for -hf or -mu."""
    settings = to_settings(arguments, build=build)
    return None if settings.hf_repo or settings.model_url else settings.model


def _line_for_section(
    line: SplitLine,
    preset: UserPreset,
    model: ListedModel,
    arguments: Sequence[Argument],
    options: Options,
) -> tuple[SplitLine, Options]:
    """Return the line as if the section had been typed in place of its name."""
    replaced = {Settings.model, *ROUTER_SETTINGS}
    typed = [a for a in arguments if a.origin == "line" and a.setting not in replaced]
    flags, options = section_flags(preset, model, typed, options)
    flags += [group for group in line.server if BY_FLAG.get(group[0]) not in replaced]
    if all(BY_FLAG.get(group[0]) is not Settings.alias for group in flags):
        flags.append(("--alias", model.section.strip() or model.name))
    return line._replace(server=flags, loose=[]), options


def resolve_model(
    arguments: Sequence[Argument], build: Capabilities, environment: Mapping[str, str]
) -> list[Argument]:
    """Replace a name that `list` shows, or a link to the hub, with flags that the server reads."""
    # Names come first, since Ollama's hf.co/USER/REPO also reads as a link.
    if (name := _local_model(arguments, build)) and may_be_name(name):
        arguments = resolve_model_name(arguments, name, build, environment)
    return list(resolve_links(arguments, build, environment))


def unread_job(
    line: SplitLine, options: Options, found: ServerSearch, environment: Mapping[str, str], why: str
) -> Job:
    """A job that can only be started as it was typed."""
    return Job(options, unread_arguments(line), Settings(), found, environment, why_unread=why)


def search_server(given: str | None, environment: Mapping[str, str]) -> ServerSearch:
    path = None
    try:
        path = find_server(given, environment)
        return ServerSearch(read_server(path, environment) if path else None)
    except ServerError as error:
        if path and not given and is_llama_program(path):
            return ServerSearch()  # other projects install a `llama` too
        return ServerSearch(error=error)


def search_machine_file(path: str) -> ServerSearch:
    return ServerSearch(described=read_machine_file(path))


def _log_detected(found: ServerSearch, machine: Machine) -> None:
    log.debug("server: %s", "none found" if found.assumes_build else " ".join(found.program))
    behaviour = (name for name, value in vars(found.build).items() if value is True)
    log.debug("build: %s", ", ".join(behaviour))
    for device in machine.as_listed:
        log.debug(
            "%s: %s, %s, %s, %s free of %s, margin %s, %s GB/s",
            device.name,
            device.description or "no name",
            device.backend,
            "shares RAM" if device.integrated else "own memory",
            format_size(device.free_bytes),
            format_size(device.total_bytes),
            format_size(device.margin_bytes),
            round(device.bandwidth_gbps or 0) or "unknown",
        )
    ram = format_size(machine.ram_bytes), format_size(machine.ram_total_bytes)
    log.debug("RAM: %s available of %s, on %s", *ram, machine.system)
