"""Finds where the server will listen, and checks that its port is free."""

from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.llamacpp import values
from llamafit.llamacpp.address import Address, require_free
from llamafit.llamacpp.secrets import masked
from llamafit.units import HIGHEST_PORT

_DEFAULT_HOST = "127.0.0.1"


def server_address(job: Job) -> Address | None:
    """Where the server will listen. None if llamafit could not read the line, or its port."""
    if job.why_unread or job.only_prints:
        return None
    given = _address_flags(job)
    try:
        port = values.whole_number(0, HIGHEST_PORT)(
            given.get("--port", str(job.build.default_port))
        )
    except ValueError:
        return None
    return Address(
        values.words(given.get("--host", _DEFAULT_HOST)),
        port,
        has_tls=bool(given.get("--ssl-key-file") and given.get("--ssl-cert-file")),
        prefix=given.get("--api-prefix", ""),
    )


def _address_flags(job: Job) -> dict[str, str]:
    return {
        argument.words[0]: argument.words[-1]
        for argument in job.arguments
        if argument.words and (argument.origin != "config" or job.build.reads_config_file)
    }


def require_free_port(job: Job) -> None:
    """Raises an error if the server that is about to start could not listen on its port."""
    if job.options.dry_run or job.options.force or job.only_prints or not job.found.server:
        return
    value_by_flag = _address_flags(job)
    if "--reuse-port" in value_by_flag or job.environment.get("LLAMA_ARG_REUSE_PORT"):
        return
    text = value_by_flag.get("--port", str(job.build.default_port))
    try:
        # llama-server would silently wrap a higher port number around.
        port = values.whole_number(0, HIGHEST_PORT)(text)
    except ValueError as error:
        if job.is_link:
            return
        raise InputError(f"--port takes {error}, not '{masked(text)}'.") from None
    require_free(values.words(value_by_flag.get("--host", _DEFAULT_HOST)), port)
