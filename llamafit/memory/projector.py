"""What a vision or audio projector takes, with the largest input that it accepts."""

from llamafit.machine.pools import HOST
from llamafit.memory.setup import Settings, Setup, Tally
from llamafit.model.addons import Encoder


def projector_device(setup: Setup) -> str:
    """All of it goes to one device, whatever -ngl and --tensor-split say (clip_ctx)."""
    machine, request = setup.machine, setup.request
    local = [device for device in machine.all_devices if device.backend != "RPC"]
    if request.projector_device:
        local = [device for device in local if device.name == request.projector_device]
    elif not (setup.dialect.late and request.devices):
        local.sort(key=lambda device: (device.unified, machine.listed.index(device.name)))
    asked = request.projector_device or request.projector_offload
    return local[0].name if local and (asked or local[0] in machine.devices) else HOST


def _compute_bytes(encoder: Encoder, flash: bool) -> int:
    ffn = encoder.ffn_width * (3 if encoder.gated else 1)
    scores = 0 if flash else encoder.heads * encoder.positions
    masks = 6 * encoder.positions**2 if encoder.masked else 0
    return 4 * encoder.positions * (max(ffn, scores, 3 * encoder.width) + 3 * encoder.width) + masks


def tally_projector(setup: Setup, settings: Settings) -> Tally:
    tally = Tally()
    if projector := setup.projector:
        place = HOST if settings.projector_on_host else projector_device(setup)
        tally[place, "projector"] += projector.size_bytes
        for encoder in projector.encoders:
            # Its backend has a scratch pool of its own, and the host holds the input's pixels.
            scratch = 2 * encoder.positions * (encoder.width + encoder.ffn_width)
            tally[place, "projector"] += _compute_bytes(encoder, setup.request.flash is not False)
            tally[place, "projector"] += scratch
            tally[HOST, "projector"] += 8 * encoder.positions * encoder.width
    return tally
