"""The logits and embeddings that the server keeps."""

from llamafit.memory.configuration import Configuration

_JSON_NUMBER_BYTES = 48  # fitted: a float, its copies as JSON values, and its text
_BACKEND_SAMPLING_BUFFERS = 4  # the logits, the sampled ones, their probabilities and their ids


def reserved_logit_rows(config: Configuration) -> int:
    """The tokens of a micro-batch that logits are reserved for."""
    if config.build.reserves_only_sampled_logits and not config.outputs.embeddings:
        return min(config.ubatch, config.sampled_tokens)
    return config.ubatch


def buffer_bytes(config: Configuration) -> int:
    """On the host. Mirrors llama_context::output_reserve."""
    model, asked = config.model, config.outputs
    if asked.embeddings:
        pooled = asked.pooling != "none" if asked.pooling else model.pools
        replies = 0 if pooled else config.cache.slots * model.width * _JSON_NUMBER_BYTES
        return (4 * (model.vocabulary + model.width) + replies) * config.ubatch
    buffers = _BACKEND_SAMPLING_BUFFERS if asked.backend_sampling else 1
    return 4 * model.vocabulary * config.sampled_tokens * buffers


def sampling_bytes(config: Configuration) -> int:
    """Backend sampling pads a copy of the logits, in a graph that is reserved after the probe."""
    if not config.outputs.backend_sampling:
        return 0
    return 4 * config.model.vocabulary * (reserved_logit_rows(config) + config.cache.slots)
