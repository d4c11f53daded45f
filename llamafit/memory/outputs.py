"""Memory for the logits and embeddings that the server keeps."""

from llamafit.memory.configuration import Configuration

_JSON_NUMBER_BYTES = 48  # fitted: a float, its copies as JSON values, and its text
_BACKEND_SAMPLING_BUFFERS = 4  # the logits, the sampled ones, their probabilities and their ids


def _is_pooled(config: Configuration) -> bool:
    """Whether an input gets a single embedding, instead of one per token."""
    given = config.settings.pooling
    return given != "none" if given else config.model.pools


def only_embeds(config: Configuration) -> bool:
    """Whether the model is for embedding or reranking, so that it gets no text requests."""
    return config.model.pools or not config.model.traits.cache or config.settings.pooling == "rank"


def embeds_without_logits(config: Configuration) -> bool:
    needs_no_logits = _is_pooled(config) or not config.model.traits.cache
    return config.settings.embeddings and needs_no_logits and config.build.pooling_skips_logits


def logit_rows(config: Configuration) -> int:
    """The maximum number of tokens whose logits are computed at once."""
    if config.settings.embeddings and not embeds_without_logits(config):
        return config.ubatch
    return min(config.ubatch, _tokens_per_step(config))


def _tokens_per_step(config: Configuration) -> int:
    """The tokens in one generation step: each slot's next token, plus the longest draft."""
    ngram_tokens = config.speculation.ngram_tokens if config.speculation else 0
    return max(config.sampled_tokens, config.cache.slots * (1 + ngram_tokens))


def reserved_logit_rows(config: Configuration) -> int:
    """The tokens of a micro-batch that logits are reserved for."""
    return logit_rows(config) if config.build.reserves_only_sampled_logits else config.ubatch


def buffer_bytes(config: Configuration) -> int:
    """The output buffer on the host. Mirrors llama_context::output_reserve."""
    model, settings = config.model, config.settings
    if settings.embeddings:
        replies = 0 if _is_pooled(config) else config.cache.slots * model.width * _JSON_NUMBER_BYTES
        logits = 4 * model.vocabulary * logit_rows(config)
        return logits + (4 * model.width + replies) * config.ubatch
    buffers = _BACKEND_SAMPLING_BUFFERS if settings.backend_sampling else 1
    return 4 * model.vocabulary * _tokens_per_step(config) * buffers


def sampling_bytes(config: Configuration) -> int:
    """Backend sampling's padded copy of the logits. It is reserved too late for a probe to see."""
    if not config.settings.backend_sampling:
        return 0
    return 4 * config.model.vocabulary * (reserved_logit_rows(config) + config.cache.slots)
