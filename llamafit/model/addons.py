"""Reads the files that llama-server loads alongside a model: projectors and LoRA adapters."""

from dataclasses import dataclass, replace

from llamafit.errors import InputError
from llamafit.model.header import Header, Keys
from llamafit.model.projector_types import IMAGE_TYPES, UNKNOWN_IMAGE, ImageType


@dataclass(frozen=True)
class Encoder:
    """A vision or audio transformer. Its widths are the values that it holds for one position."""

    kind: str
    width: int
    ffn_width: int
    heads: int
    gated: bool
    has_f16_weights: bool  # or f32; and none of another type
    input_width: int  # the pixels of a patch, or the mel bins of two frames
    convolution_width: int  # the result of the first convolution of a recording
    output_width: int  # of one token
    has_deepstack: bool  # it keeps the results of some inner blocks, for the model's first ones


@dataclass(frozen=True)
class ImageLimits:
    type: ImageType
    patches_per_token: int
    file_tokens: int  # of the largest image, if the file sets that; else 0


@dataclass(frozen=True)
class Projector:
    path: str | None  # which a probe needs. None: it is not downloaded
    size_bytes: int  # as it is loaded
    vision: Encoder | None
    images: ImageLimits | None  # set with `vision`
    audio: Encoder | None


def read_projector(name: str, header: Header, path: str | None = None) -> Projector:
    metadata = header.metadata
    if metadata.get("general.architecture") != "clip":
        raise InputError(f"{name} is not a projector. Give --mmproj the model's mmproj file.")
    vision = images = audio = None
    if metadata.get("clip.has_vision_encoder"):
        keys = Keys(name, metadata, "clip.vision")
        patch = keys("patch_size") or 14
        vision = _read_encoder(header, keys, "v.", input_width=3 * patch**2)
        images = _read_image_limits(keys, vision.kind, patch)
        if not vision.heads:  # with no blocks, it takes all pixels of a token as one patch
            vision = replace(vision, input_width=vision.input_width * images.patches_per_token)
            images = replace(images, patches_per_token=1)
    if metadata.get("clip.has_audio_encoder"):
        keys = Keys(name, metadata, "clip.audio")
        audio = _read_encoder(header, keys, "a.", input_width=2 * keys("num_mel_bins"))
    size_bytes = sum(tensor.size_bytes for tensor in header.tensors)
    if vision and audio:  # each encoder loads the patch embedding, whether it uses it or not
        size_bytes += sum(t.size_bytes for t in header.tensors if t.name.startswith("v.patch_embd"))
    return Projector(path, size_bytes, vision, images, audio)


def _read_encoder(header: Header, keys: Keys, prefix: str, input_width: int) -> Encoder:
    tensors = [tensor for tensor in header.tensors if tensor.name.startswith(prefix)]
    deepstack = [t for t in tensors if "deepstack" in t.name and t.name.endswith("fc2.weight")]
    # Such a convolution has one input channel, and halves both the frames and the mel bins.
    channels = [t.shape[3] for t in tensors if len(t.shape) == 4 and t.shape[2] == 1]
    # Some converters store no width for the FFN, or a wrong one.
    ffn_widths = [max(t.shape) for t in tensors if t.shape and t.name.endswith(".ffn_up.weight")]
    return Encoder(
        kind=str(keys.raw("projector_type") or header.metadata.get("clip.projector_type", "mlp")),
        width=keys("embedding_length"),
        ffn_width=max(ffn_widths, default=keys("feed_forward_length")),
        heads=keys("attention.head_count") if keys("block_count") else 0,
        gated=any("ffn_gate" in tensor.name for tensor in tensors),
        has_f16_weights=all(tensor.type in ("F16", "F32") for tensor in header.tensors),
        input_width=input_width,
        convolution_width=max(channels, default=0) * keys("num_mel_bins") // 2,
        output_width=keys("projection_dim") * (1 + len(deepstack)),
        has_deepstack=bool(deepstack),
    )


def _read_image_limits(keys: Keys, kind: str, patch: int) -> ImageLimits:
    image_type = IMAGE_TYPES.get(kind, UNKNOWN_IMAGE)
    merge = keys("spatial_merge_size") or keys("projector.scale_factor") or image_type.merge
    pixels = keys("image_max_pixels")
    if not image_type.tokens:
        pixels = keys("image_size") ** 2
    elif image_type.has_longest_edge:
        default_edge = keys("image_size") if kind == "lightonocr" else 0
        pixels = keys("preproc_image_size", default_edge) ** 2
    return ImageLimits(image_type, merge**2, -(-pixels // (patch * merge) ** 2))


def read_adapter(name: str, header: Header) -> list[tuple[str, int]]:
    """For each tensor of a LoRA: its base tensor, which determines its device, and its size."""
    if header.metadata.get("general.type") != "adapter":
        raise InputError(f"{name} is not a LoRA adapter. Give --lora a GGUF adapter.")
    return [(tensor.name.rpartition(".lora_")[0], tensor.size_bytes) for tensor in header.tensors]
