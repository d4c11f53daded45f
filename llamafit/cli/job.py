"""What every command starts from: the line, the environment and the server that they name."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamafit.cli.options import ARITIES, read_options
from llamafit.errors import InputError, ServerError
from llamafit.machine.detect import detect
from llamafit.machine.pools import Machine
from llamafit.request import Options, Request
from llamafit.server import flags
from llamafit.server.arguments import Argument, read_arguments, split_line, to_request
from llamafit.server.build import HOW_TO_GET, Build, find_server, read_build
from llamafit.server.dialect import Dialect


@dataclass(frozen=True)
class Job:
    command: str
    options: Options
    own: Sequence[tuple[str, ...]]  # the options as they were typed
    arguments: Sequence[Argument]
    request: Request
    build: Build | None
    server_error: ServerError | None  # kept back, so that a wrong model is reported first

    @property
    def dialect(self) -> Dialect:
        return self.build.dialect if self.build else Dialect()

    @property
    def names_model(self) -> bool:
        return bool(self.request.model or self.request.model_url or self.request.hf_repo)

    @property
    def real_options(self) -> list[str]:
        """The typed options that a real start would take as well."""
        left_out = ("--gpu", "--unified", "--json", "--dry-run") + ("--ram",) * self.options.pretend
        return [word for group in self.own if group[0] not in left_out for word in group]

    def server(self) -> Build:
        if not self.build:
            raise self.server_error or ServerError(f"no llama-server on PATH. {HOW_TO_GET}")
        return self.build

    def machine(self) -> Machine:
        """Explaining and pretending do without a server, but not with a broken one."""
        optional = self.options.pretend or self.command in ("explain", "devices")
        if optional and not self.build and not self.server_error:
            return detect(self.options, self.request, None)
        build = self.server()
        return detect(self.options, self.request, lambda: build.list_devices(self.request.rpc))

    def unplannable(self) -> str | None:
        """Why no plan can be made for this line."""
        for argument in self.arguments:
            name = argument.words[0] if argument.words else ""
            if flags.is_preset(name):
                return f"{name} is a built-in preset, which does not say what it loads"
            if argument.key == "docker_repo":
                return f"{name} names a model that only llama-server can fetch"
        if not self.names_model:
            return "no model is named (without one, llama-server is a router of many)"
        if self.request.split_mode == "tensor":
            return "-sm tensor hides the cards behind one device"
        return None

    def require_plannable(self) -> None:
        if why := self.unplannable():
            raise InputError(
                f"cannot plan: {why}. Name a GGUF file or -hf REPO and leave the rest out, "
                "or start the line as it is with `llamafit serve --force`."
            )


def read_job(command: str, words: Sequence[str]) -> Job:
    """The line is split twice: only the server that it names knows which flags take a value."""
    line = split_line(words, ARITIES, Dialect())
    if any(group[0] in ("--help", "-h") for group in line.own):
        from llamafit.cli import help

        help.run([command, "--help"])
    named = read_options(command, [group for group in line.own if group[0] == "--server"])
    build, server_error = None, None
    try:
        path = find_server(named.server)
        build = read_build(path) if path else None
    except ServerError as error:
        server_error = error
    dialect = build.dialect if build else Dialect()
    line = split_line(words, ARITIES, dialect)
    options, arguments = read_options(command, line.own), read_arguments(line, dialect)
    request = to_request(arguments, options.gpu_only)
    return Job(command, options, line.own, arguments, request, build, server_error)
