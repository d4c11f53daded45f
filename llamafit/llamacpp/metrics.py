"""The figures that llama-server reports at /metrics."""

import contextlib
import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

METRICS_VARIABLE = "LLAMA_ARG_ENDPOINT_METRICS"

_LEAST_S = 0.001
_METRIC = re.compile(r"^llamacpp:(\w+) (\S+)$", re.MULTILINE)

Count = Annotated[float, Meta(ge=0, le=1e15)]


class Metrics(Struct, frozen=True):
    """The figures of /metrics. All but the requests count from the server's start."""

    read_tokens: Count = field(name="prompt_tokens_total")  # without those from the cache
    read_seconds: Count = field(name="prompt_seconds_total")
    reply_tokens: Count = field(name="tokens_predicted_total")
    reply_seconds: Count = field(name="tokens_predicted_seconds_total")  # added over the slots
    batches: Count = field(name="n_decode_total", default=0)
    busy_slots: Count = field(name="n_busy_slots_per_decode", default=1)
    longest_tokens: Count = field(name="n_tokens_max", default=0)  # of a request with its reply
    running_requests: Count = field(name="requests_processing", default=0)
    waiting_requests: Count = field(name="requests_deferred", default=0)
    # Build 9222 has none of these, and 11669 has them all.
    cached_tokens: Count | None = field(name="prompt_tokens_cached_total", default=None)
    drafts: Count = field(name="spec_decode_num_drafts_total", default=0)
    drafted_tokens: Count = field(name="spec_decode_num_draft_tokens_total", default=0)
    accepted_tokens: Count = field(name="spec_decode_num_accepted_tokens_total", default=0)

    @property
    def prompt_tps(self) -> float | None:
        return _ratio(self.read_tokens, self.read_seconds)

    @property
    def generation_tps(self) -> float | None:
        """None if all replies had one token, for which the server counts no time."""
        return self.reply_tokens / self.reply_seconds if self.reply_seconds >= _LEAST_S else None

    @property
    def reused_share(self) -> float | None:
        if self.cached_tokens is None:
            return None
        return _ratio(self.cached_tokens, self.cached_tokens + self.read_tokens)

    @property
    def accepted_share(self) -> float | None:
        return _ratio(self.accepted_tokens, self.drafted_tokens)

    @property
    def tokens_per_step(self) -> float:
        """The tokens that checking one draft yields: those accepted, and the model's own."""
        return 1 + (_ratio(self.accepted_tokens, self.drafts) or 0)


def _ratio(amount: float, whole: float) -> float | None:
    return amount / whole if whole else None


def parse_metrics(text: str) -> Metrics | None:
    """Return None for any other text, such as an error."""
    with contextlib.suppress(ValueError):
        return msgspec.convert(dict(_METRIC.findall(text)), Metrics, strict=False)
    return None
