"""What a vision or audio projector takes, with the largest input that it accepts."""

from llamafit.machine.pools import HOST, Machine
from llamafit.memory.setup import Settings, Setup, Tally
from llamafit.model.addons import Encoder
from llamafit.request import Request


def projector_device(machine: Machine, request: Request) -> str:
    """All of it goes to one device, whatever -ngl and --tensor-split say (clip_ctx)."""
    local = [device.name for device in machine.devices if device.backend != "RPC"]
    if request.projector_device:
        return request.projector_device if request.projector_device in local else HOST
    first_listed = next((name for name in machine.listed if not name.startswith("RPC")), None)
    return first_listed if local and first_listed == local[0] else HOST


def _compute_bytes(encoder: Encoder, flash: bool) -> int:
    ffn = encoder.ffn_width * (3 if encoder.gated else 1)
    scores = 0 if flash else encoder.heads * encoder.positions
    masks = 6 * encoder.positions**2 if encoder.masked else 0
    return 4 * encoder.positions * (max(ffn, scores, 3 * encoder.width) + 3 * encoder.width) + masks


def tally_projector(setup: Setup, settings: Settings) -> Tally:
    tally = Tally()
    if projector := setup.projector:
        place = (
            HOST if settings.projector_on_host else projector_device(setup.machine, setup.request)
        )
        tally[place, "projector"] += projector.size_bytes
        for encoder in projector.encoders:
            # Its backend has a scratch pool of its own, and the host holds the input's pixels.
            scratch = 2 * encoder.positions * (encoder.width + encoder.ffn_width)
            tally[place, "projector"] += _compute_bytes(encoder, setup.request.flash is not False)
            tally[place, "projector"] += scratch
            tally[HOST, "projector"] += 8 * encoder.positions * encoder.width
    return tally
