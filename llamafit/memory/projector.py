"""The memory of a projector: its weights, and each encoder's buffers at its largest input.

The server first allocates for a small image, and again when a larger one comes. The "worst case"
of its --fit is that small image too. So the probe's figure is scaled up to the largest.
"""

from typing import NamedTuple

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import CUDA_HEAD_SIZES, HOST
from llamafit.memory import images, scratch, vulkan
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Usage
from llamafit.model.addons import Encoder, Projector
from llamafit.model.projector_types import AUDIO_PIECES
from llamafit.units import GIB, MIB

_WARMUP_FRAMES = 3000
_WHOLE_RECORDING = 5  # times those frames: 10 minutes for Gemma 4 12B, and else two and a half
_CONVOLUTION_COPIES = 3.2  # fitted to Qwen3 Omni's audio encoder
_OTHER_GRAPH_BYTES = GIB  # assumed, for an encoder that is no plain transformer
_REQUEST_BYTES = 128 * MIB  # measured: the copies of a photo of 8 megapixels, before it is resized
# A mask is made as f32 and converted on the device. Later builds convert it on the host.
_MASK_BYTES, _F16_MASK_BYTES, _HOST_MASK_BYTES = 6, 2, 8


class _Input(NamedTuple):
    """The largest image or recording of one encoder."""

    encoder: Encoder
    positions: int
    tokens: int
    warmup_positions: int | None  # None if not known
    is_masked: bool = False
    is_transformer: bool = True


class _Attention(NamedTuple):
    """How a build runs an encoder's attention, which is all that grows faster than its input."""

    flash: bool
    mask_bytes: int


def usage(config: Configuration) -> Usage:
    result = Usage()
    if not config.projector:
        return result
    projector, place = config.projector
    device = next((d for d in config.machine.all_devices if d.name == place), None)
    inputs = _largest_inputs(config, projector)
    attention = _expected_attention(config, inputs, device)
    compute_bytes = sum(_compute_bytes(each, each.positions, attention) for each in inputs)
    if probed_bytes := config.correction.projector_bytes.get(place):
        compute_bytes = _scaled_bytes(inputs, probed_bytes - projector.size_bytes, compute_bytes)
    result[place, "projector"] += projector.size_bytes + compute_bytes
    result[HOST, "projector"] += _REQUEST_BYTES
    for each in inputs:
        result[HOST, "projector"] += _host_bytes(each, attention, device)
        if device:  # each encoder has a backend, and so a scratch pool, of its own
            result[place, "projector"] += scratch.encoder_bytes(
                device, each.encoder, each.positions
            )
    return result


def _largest_inputs(config: Configuration, projector: Projector) -> list[_Input]:
    inputs = []
    if projector.vision and projector.images:
        kind, patches = projector.images.type, projector.images.patches_per_token
        limit = tokens = images.image_tokens(projector, config.settings, config.build)
        if kind.tokens:  # the server refuses a prompt that is too long before it encodes it
            tokens = min(tokens, config.cache.slot_tokens)
        if images.is_capped(projector, config.build):
            tokens = min(tokens, config.ubatch)
        if kind.joins_images:
            tokens = max(tokens, config.settings.mtmd_batch_max_tokens or 0)
        warmup = None
        if kind.is_warmup_known:
            warmup = (kind.warmup_tokens or limit) * patches
        # The buffer of the warm-up stays, even if every image is smaller.
        tokens = max(tokens, (warmup or 0) // patches, 1)
        sizes = tokens * patches, tokens, warmup
        inputs.append(_Input(projector.vision, *sizes, kind.is_masked, kind.is_transformer))
    if audio := projector.audio:
        warmup = _WARMUP_FRAMES // 2 if audio.heads else _WARMUP_FRAMES  # it has no convolution
        positions = warmup * AUDIO_PIECES.get(audio.kind, _WHOLE_RECORDING)
        inputs.append(_Input(audio, positions, positions, warmup))
    return inputs


def _expected_attention(
    config: Configuration, inputs: list[_Input], device: Device | None
) -> _Attention:
    # Encoders got flash attention in the same week as that flag.
    flash = config.cache.flash and config.build.has("--image-max-tokens")
    if device and device.traits.has_cuda_kernels:
        encoders = [each.encoder for each in inputs if each.encoder.heads]
        flash = flash and all(e.width // e.heads in CUDA_HEAD_SIZES for e in encoders)
    return _Attention(flash, _F16_MASK_BYTES if config.build.caps_image_tokens else _MASK_BYTES)


def _compute_bytes(largest: _Input, positions: int, attention: _Attention) -> int:
    """One encoder's compute buffer for so many positions.

    Gemma 4 26B at 2,304 patches: 4 x 2,304 x (3 x 4,304 + 3 x 1,152 + 768) bytes are 150.6 MiB.
    """
    encoder = largest.encoder
    if not largest.is_transformer:
        return _OTHER_GRAPH_BYTES
    if not encoder.heads:  # it only projects its input
        return 4 * positions * (2 * max(encoder.input_width, encoder.width) + encoder.output_width)
    ffn_values = encoder.ffn_width * (3 if encoder.gated else 1)
    convolution_values = int(_CONVOLUTION_COPIES * encoder.convolution_width)
    values = max(ffn_values, convolution_values, 3 * encoder.width) + 3 * encoder.width
    size = 4 * positions * (values + encoder.input_width)
    if encoder.has_deepstack:
        size += 5 * encoder.output_width * positions * largest.tokens // largest.positions
    pair_bytes = attention.mask_bytes if largest.is_masked else 0
    if not attention.flash:
        pair_bytes += 4 * encoder.heads
    return size + pair_bytes * positions**2


def _scaled_bytes(inputs: list[_Input], probed_bytes: int, computed_bytes: int) -> int:
    """The compute buffers at the largest inputs, from the probe's figure for those at warm-up."""
    warmups = [(each, each.warmup_positions) for each in inputs if each.warmup_positions]
    if len(warmups) < len(inputs) or probed_bytes < MIB:  # `no-warmup` leaves only the weights
        return max(computed_bytes, probed_bytes)

    def at_warmup(attention: _Attention) -> int:
        return sum(_compute_bytes(each, count, attention) for each, count in warmups)

    # The figure tells whether the device has flash attention for the encoder, and the mask's type.
    ways = [_Attention(f, size) for f in (True, False) for size in (_F16_MASK_BYTES, _MASK_BYTES)]
    attention = min(ways, key=lambda way: abs(at_warmup(way) - probed_bytes))
    growths = [each.positions / count for each, count in warmups]
    # What the formula misses grows with the input. Assume the worse of two encoders.
    missed_bytes = probed_bytes - at_warmup(attention)
    missed_bytes = int(missed_bytes * (max(growths) if missed_bytes > 0 else min(growths)))
    size = sum(_compute_bytes(each, each.positions, attention) for each in inputs) + missed_bytes
    return max(size, probed_bytes)  # a buffer never shrinks


def _host_bytes(largest: _Input, attention: _Attention, device: Device | None) -> int:
    """The copies of an input and of its tokens in RAM."""
    encoder, positions = largest.encoder, largest.positions
    size = 16 * positions * encoder.input_width + 12 * largest.tokens * encoder.output_width
    if largest.is_masked:
        size += _HOST_MASK_BYTES * positions**2
    score_bytes = 0 if attention.flash else 4 * encoder.heads * positions**2
    if device and device.traits.has_vulkan_shaders and score_bytes >= vulkan.TENSOR_LIMIT_BYTES:
        size += score_bytes  # the CPU computes them
    return size
