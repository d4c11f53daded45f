"""The logits and embeddings that the server keeps."""

from llamafit.memory.configuration import Configuration

_JSON_NUMBER_BYTES = 48  # fitted: a float, its copies as JSON values, and its text
_BACKEND_SAMPLING_BUFFERS = 4  # the logits, the sampled ones, their probabilities and their ids


def pooling(config: Configuration) -> bool:
    """Whether an input gets one embedding, and not one for each token."""
    settings = config.settings.pooling
    return settings != "none" if settings else config.model.pools


def only_embeds(config: Configuration) -> bool:
    """Whether the model was made to embed or rerank, so that nobody will ask it for text."""
    return config.model.pools or not config.model.traits.cache or config.settings.pooling == "rank"


def embeds_without_logits(config: Configuration) -> bool:
    needs_none = pooling(config) or not config.model.traits.cache
    return config.settings.embeddings and needs_none and config.build.pooling_skips_logits


def logit_rows(config: Configuration) -> int:
    """The most tokens whose logits are computed at once."""
    if config.settings.embeddings and not embeds_without_logits(config):
        return config.ubatch
    return min(config.ubatch, _checked_tokens(config))


def _checked_tokens(config: Configuration) -> int:
    """In one step of generation: each slot's next token, and the longest draft after it."""
    ngram_tokens = config.speculation.ngram_tokens if config.speculation else 0
    return max(config.sampled_tokens, config.cache.slots * (1 + ngram_tokens))


def reserved_logit_rows(config: Configuration) -> int:
    """The tokens of a micro-batch that logits are reserved for."""
    return logit_rows(config) if config.build.reserves_only_sampled_logits else config.ubatch


def buffer_bytes(config: Configuration) -> int:
    """On the host. Mirrors llama_context::output_reserve."""
    model, settings = config.model, config.settings
    if settings.embeddings:
        replies = 0 if pooling(config) else config.cache.slots * model.width * _JSON_NUMBER_BYTES
        logits = 4 * model.vocabulary * logit_rows(config)
        return logits + (4 * model.width + replies) * config.ubatch
    buffers = _BACKEND_SAMPLING_BUFFERS if settings.backend_sampling else 1
    return 4 * model.vocabulary * _checked_tokens(config) * buffers


def sampling_bytes(config: Configuration) -> int:
    """Backend sampling pads a copy of the logits, in a graph that is reserved after the probe."""
    if not config.settings.backend_sampling:
        return 0
    return 4 * config.model.vocabulary * (reserved_logit_rows(config) + config.cache.slots)
