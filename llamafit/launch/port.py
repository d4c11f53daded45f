"""Finds a busy port before time goes into a download or a plan."""

from llamafit.core.errors import InputError
from llamafit.core.secrets import masked
from llamafit.core.units import HIGHEST_PORT
from llamafit.launch.job import Job
from llamafit.server import values
from llamafit.server.address import require_free

_DEFAULT_HOST = "127.0.0.1"


def require_free_port(job: Job) -> None:
    """For a job that is about to become a server."""
    if job.options.dry_run or job.options.force or job.is_question or not job.found.server:
        return
    settings = {
        argument.words[0]: argument.words[-1]
        for argument in job.arguments
        if argument.words and (argument.origin != "config" or job.build.reads_config_file)
    }
    if "--reuse-port" in settings or job.environment.get("LLAMA_ARG_REUSE_PORT"):
        return
    text = settings.get("--port", str(job.build.default_port))
    try:
        # llama-server would wrap a higher one around.
        port = values.whole_number(0, HIGHEST_PORT)(text)
    except ValueError as error:
        raise InputError(f"--port takes {error}, not '{masked(text)}'.") from None
    require_free(values.words(settings.get("--host", _DEFAULT_HOST)), port)
