"""How many tokens the largest image has, which depends on the file, the flags and the build."""

from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.model.addons import Projector
from llamafit.model.projector_types import CAUSAL_GEMMA_4_WIDTHS, EARLIER_GEMMA_4_TOKENS

_USUAL_TOKENS = 4096
_MOST_TOKENS = 16384  # a larger image would need tens of GiB
_TOKENS_BEFORE_FLAG = 1369  # builds without --image-max-tokens stop at 1,024 pixels a side
_GEMMA_4 = ("gemma4v", "gemma4uv")


def image_tokens(projector: Projector, settings: Settings, build: Capabilities) -> int:
    """The tokens of the largest image or tile, before -ub limits them. 0 for audio alone."""
    vision, images = projector.vision, projector.images
    if not vision or not images:
        return 0
    given = max(settings.image_max_tokens or 0, 0)
    if not images.type.tokens:
        return images.file_tokens
    if not images.type.takes_limit:
        return images.file_tokens or max(given, images.type.tokens)
    if limit := given or limit_to_set(projector, settings):
        return limit
    if vision.kind in _GEMMA_4 and not build.has_larger_gemma_images:
        return EARLIER_GEMMA_4_TOKENS
    if not build.has("--image-max-tokens"):
        return min(images.type.tokens, _TOKENS_BEFORE_FLAG)
    return max(images.file_tokens, images.type.tokens)  # only later builds read the file's


def limit_to_set(projector: Projector, settings: Settings) -> int | None:
    """The value of --image-max-tokens for a type whose own limit no machine has the memory for."""
    is_open = settings.image_max_tokens is None
    if is_open and projector.images and projector.images.type.tokens > _MOST_TOKENS:
        return max(_USUAL_TOKENS, settings.image_min_tokens or 0)
    return None


def unsplit_tokens(projector: Projector, settings: Settings, build: Capabilities) -> int:
    """The tokens of the largest image, if the model must read them in one micro-batch; else 0."""
    return image_tokens(projector, settings, build) if _is_non_causal(projector, build) else 0


def is_capped(projector: Projector, build: Capabilities) -> bool:
    """True if the server shrinks an image until it fits in one micro-batch."""
    can_shrink = projector.images is not None and projector.images.type.tokens > 0
    return can_shrink and build.caps_image_tokens and _is_non_causal(projector, build)


def exceeds_ubatch(
    projector: Projector, settings: Settings, build: Capabilities, ubatch: int
) -> bool:
    """True if an image can abort the server, unless -b is as small as this -ub."""
    return not is_capped(projector, build) and unsplit_tokens(projector, settings, build) > ubatch


def _is_non_causal(projector: Projector, build: Capabilities) -> bool:
    vision, images = projector.vision, projector.images
    if not vision or not images or not images.type.is_non_causal:
        return False
    is_small_gemma = vision.kind in _GEMMA_4 and vision.output_width in CAUSAL_GEMMA_4_WIDTHS
    return not (is_small_gemma and build.caps_image_tokens)
