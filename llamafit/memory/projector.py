"""What a vision or audio projector takes, with the largest input that it accepts."""

from llamafit.core.machine import HOST
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Tally
from llamafit.model.addons import Encoder


def tally_projector(config: Configuration) -> Tally:
    tally = Tally()
    if not config.projector:
        return tally
    projector, place = config.projector
    tally[place, "projector"] += projector.size_bytes
    for encoder in projector.encoders:
        # Its backend has a scratch pool of its own, and the host holds the input's pixels.
        scratch_bytes = 2 * encoder.positions * (encoder.width + encoder.ffn_width)
        tally[place, "projector"] += _compute_bytes(encoder, config.cache.flash) + scratch_bytes
        tally[HOST, "projector"] += 8 * encoder.positions * encoder.width
    return tally


def _compute_bytes(encoder: Encoder, flash: bool) -> int:
    ffn = encoder.ffn_width * (3 if encoder.gated else 1)
    scores = 0 if flash else encoder.heads * encoder.positions
    masks = 6 * encoder.positions**2 if encoder.masked else 0
    return 4 * encoder.positions * (max(ffn, scores, 3 * encoder.width) + 3 * encoder.width) + masks
