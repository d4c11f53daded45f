"""Reads the files that llama-server loads alongside a model: projectors and LoRA adapters."""

from dataclasses import dataclass

from llamafit.errors import InputError
from llamafit.model.header import Header, Keys

# Encoders that accept images of any size: (maximum tokens per image, patches along each side of a
# token). Mirrors clip_model_loader::load_hparams.
_LARGEST_IMAGE = {
    "qwen2vl_merger": (4096, 2),
    "qwen2.5vl_merger": (4096, 2),
    "qwen2.5o": (4096, 2),
    "qwen3vl_merger": (4096, 2),
    "glm4v": (4096, 2),
    "pixtral": (1024, 1),
    "lightonocr": (1024, 1),
    "kimivl": (1024, 2),
    "gemma4v": (280, 3),
    "lfm2": (256, 2),
}
_DEFAULT_IMAGE = (4096, 2)
_FIXED_SIZE = "mlp ldp ldpv2 adapter gemma3 gemma3nv idefics3 internvl llama4 cogvlm janus_pro"
_WINDOW_MASKED = ("qwen2.5vl_merger", "qwen2.5o")
_JOINS_IMAGES = ("gemma4v", "internvl")
_AUDIO_FRAMES = 1500


@dataclass(frozen=True)
class Encoder:
    """A vision or audio transformer, at the largest input that it accepts."""

    positions: int
    width: int
    ffn_width: int
    heads: int
    gated: bool
    masked: bool = False


@dataclass(frozen=True)
class Projector:
    size_bytes: int
    encoders: tuple[Encoder, ...]
    joins_images: bool = False  # newer builds encode several at once, up to --mtmd-batch-max-tokens


def read_projector(
    name: str, header: Header, image_tokens: int | None, batch_tokens: int | None = None
) -> Projector:
    metadata = header.metadata
    if metadata.get("general.architecture") != "clip":
        raise InputError(f"{name} is not a projector. Give --mmproj the model's mmproj file.")
    gated = any("ffn_gate" in tensor.name for tensor in header.tensors)

    def encoder(keys: Keys, positions: int, masked: bool = False) -> Encoder:
        width, heads = keys("embedding_length"), keys("attention.head_count")
        return Encoder(positions, width, keys("feed_forward_length"), heads, gated, masked)

    encoders, kind = [], ""
    if metadata.get("clip.has_vision_encoder"):
        keys = Keys(name, metadata, "clip.vision")
        kind = str(keys.raw("projector_type") or metadata.get("clip.projector_type", "mlp"))
        patches = _max_patches(keys, kind, image_tokens)
        if batch_tokens and kind in _JOINS_IMAGES:
            patches = max(patches, batch_tokens * _merge_size(keys, kind) ** 2)
        encoders.append(encoder(keys, patches, kind in _WINDOW_MASKED))
    if metadata.get("clip.has_audio_encoder"):
        encoders.append(encoder(Keys(name, metadata, "clip.audio"), _AUDIO_FRAMES))
    size_bytes = sum(tensor.size_bytes for tensor in header.tensors)
    return Projector(size_bytes, tuple(encoders), kind in _JOINS_IMAGES)


def _max_patches(keys: Keys, kind: str, image_tokens: int | None) -> int:
    patch = keys("patch_size") or 14
    if kind in _FIXED_SIZE.split():
        return (keys("image_size") // patch) ** 2
    tokens, merge = _LARGEST_IMAGE.get(kind, _DEFAULT_IMAGE)[0], _merge_size(keys, kind)
    if image_tokens:
        return image_tokens * merge**2
    return keys("image_max_pixels") // patch**2 or tokens * merge**2


def _merge_size(keys: Keys, kind: str) -> int:
    """The number of patches along each side of a token."""
    default = _LARGEST_IMAGE.get(kind, _DEFAULT_IMAGE)[1]
    return keys("spatial_merge_size") or keys("projector.scale_factor") or default


def read_adapter(name: str, header: Header) -> list[tuple[str, int]]:
    """For each tensor of a LoRA: its base tensor, which determines its device, and its size."""
    if header.metadata.get("general.type") != "adapter":
        raise InputError(f"{name} is not a LoRA adapter. Give --lora a GGUF adapter.")
    return [(tensor.name.rpartition(".lora_")[0], tensor.size_bytes) for tensor in header.tensors]
