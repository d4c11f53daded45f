"""Points out a projector that lies beside a model, and that the line does not load."""

from collections.abc import Iterator

from llamafit.core.errors import InputError
from llamafit.core.request import Request
from llamafit.core.shell import ShellCommand
from llamafit.model.companions import best_projector, kind_by_header, suspects_beside
from llamafit.model.files import read_parts
from llamafit.model.sources import ModelFiles


def projector_offer(request: Request, files: ModelFiles) -> Iterator[str]:
    if files.projector or not request.projector.automatic or not files.model.path:
        return
    suspects = (path for path in suspects_beside(files.model.path) if "mmproj" in path.lower())
    if path := best_projector(filter(_is_projector, suspects)):
        flag = ShellCommand(["--mmproj", path]).line()
        yield (
            "The model will take only text, though its projector lies beside it. To load that, "
            f"add {flag}; or add --no-mmproj to hide this."
        )


def _is_projector(path: str) -> bool:
    try:
        return kind_by_header(read_parts(path)) == "projector"
    except InputError:  # a neighbour's fault is not this plan's
        return False
