"""Facts about each type of projector that are in llama.cpp's code instead of the GGUF file.

Mirrors clip_model_loader::load_hparams and mtmd_decode_use_non_causal in tools/mtmd.
"""

from typing import NamedTuple


class ImageType(NamedTuple):
    """How large an image can be for one type. A patch is one position of the encoder."""

    tokens: int = 0  # of the largest image. 0: every image or tile is resized to `image_size`
    merge: int = 2  # patches along each side of a token, unless the file says
    warmup_tokens: int = 0  # of the image that the server and its --fit start with. 0: the largest
    is_warmup_known: bool = True
    takes_limit: bool = True  # False: the file's `image_max_pixels` overrules --image-max-tokens
    has_longest_edge: bool = False  # the file may limit the image's sides instead
    is_masked: bool = False  # it attends in windows, through a mask over all pairs of patches
    is_non_causal: bool = False  # the model reads a whole image in one micro-batch
    joins_images: bool = False  # it encodes several at once, up to --mtmd-batch-max-tokens
    is_transformer: bool = True  # False: its graph has convolutions, or a second encoder


def _each(names: str, kind: ImageType) -> dict[str, ImageType]:
    return dict.fromkeys(names.split(), kind)


_FIXED_SIZE = """
    adapter cogvlm cohere2v granite4_vision idefics3 janus_pro ldp ldpv2 llama4 minicpmv4_6
    minicpmv4_7 mlp nemotron_v2_vl resampler step3vl
"""
_QWEN = ImageType(4096, warmup_tokens=46 * 46)
_BY_FILE = _QWEN._replace(takes_limit=False)
_GEMMA_4 = ImageType(1120, merge=3, warmup_tokens=256, is_non_causal=True)
_PIXTRAL = ImageType(1024, merge=1, warmup_tokens=256, has_longest_edge=True)

IMAGE_TYPES = {
    **_each(_FIXED_SIZE, ImageType()),
    "internvl": ImageType(joins_images=True),
    "gemma3": ImageType(merge=4, is_non_causal=True),
    **_each("gemma3nv yasa2", ImageType(is_transformer=False)),
    **_each(
        "deepseekocr deepseekocr2",
        ImageType(256, merge=4, takes_limit=False, joins_images=True, is_transformer=False),
    ),
    "gemma4v": _GEMMA_4._replace(joins_images=True),
    "gemma4uv": _GEMMA_4,
    **_each("qwen2vl_merger qwen3vl_merger ling3vl glm4v glm5v lfm3vl", _QWEN),
    **_each("qwen2.5vl_merger qwen2.5o", _QWEN._replace(is_masked=True)),
    **_each("dots_ocr dots3note_v magevl", _BY_FILE),
    **_each("exaone4_5 mimovl", _BY_FILE._replace(is_masked=True)),
    **_each("paddleocr hunyuanocr", _BY_FILE._replace(warmup_tokens=28 * 28)),
    "phi4": _BY_FILE._replace(merge=1, warmup_tokens=256),
    "nemotron_omni": _BY_FILE._replace(is_warmup_known=False),
    "hunyuanvl": ImageType(16384, warmup_tokens=1024, takes_limit=False),
    **_each("pixtral lightonocr", _PIXTRAL),
    **_each("lfm2 d1omni_v", ImageType(256)),
    "kimivl": ImageType(1024, warmup_tokens=256),
    "kimik25": ImageType(4096, takes_limit=False),
    "minimax_m3": ImageType(576, warmup_tokens=256),
    "muse-glimmer": ImageType(4096, warmup_tokens=1024, is_masked=True),
    "youtuvl": ImageType(62500, warmup_tokens=256, is_masked=True),
    "deepseek4v": ImageType(384, warmup_tokens=256, is_non_causal=True),
    "deepseek41v": ImageType(1024, warmup_tokens=256, is_non_causal=True),
}
# The usual limit, with all that makes an encoder large.
UNKNOWN_IMAGE = ImageType(
    4096, is_warmup_known=False, takes_limit=False, is_masked=True, joins_images=True
)
EARLIER_GEMMA_4_TOKENS = 280  # up to at least build 9222
# On builds that lower an image's tokens to -ub, Gemma 4 E2B and E4B read an image as they do text.
CAUSAL_GEMMA_4_WIDTHS = (1536, 2560)

# The server warms up an audio encoder with 3,000 frames, which are 30 seconds for most. These types
# cut a recording into pieces of that many times as much. Every other type encodes it whole.
AUDIO_PIECES = {
    **dict.fromkeys(("gemma4a", "glma", "meralion", "musicflamingo", "qwen2.5o"), 1),
    **dict.fromkeys(("qwen2a", "qwen3a", "ultravox", "voxtral"), 1),
    "dots3note_a": 2,
}
