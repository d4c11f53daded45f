"""Asks a running llama-server how it is, at /props, /metrics and a router's /models.

None of the three loads a model. On older builds /metrics wakes a sleeping one, so the caller
decides whether to ask for it.
"""

import contextlib
import http.client
import os
import re
import socket
import ssl
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Annotated, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Meta, Struct, field

from llamafit.llamacpp.address import Address, reachable_host

METRICS_VARIABLE = "LLAMA_ARG_ENDPOINT_METRICS"

_REPLY_BYTES = 1 << 24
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


class Properties(Struct):
    is_sleeping: bool = False
    role: str = ""


class ModelState(Struct):
    value: str
    failed: bool = False
    exit_code: int | None = None


class RouterModel(Struct):
    id: str
    status: ModelState


class _RouterModels(Struct):
    data: list[RouterModel]


class Reply(NamedTuple):
    status: int | None  # None if there was no answer in time
    body: bytes = b""


class Client:
    """Asks one server, and gives up on all requests together after `limit_s`."""

    def __init__(self, address: Address, keys: Sequence[str], limit_s: float) -> None:
        self._address, self._keys = address, keys
        self._deadline = time.monotonic() + limit_s

    def properties(self) -> tuple[int | None, Properties]:
        """Return the reply's status, and what the server says of itself if that is 200."""
        reply = self._get("/props")
        with contextlib.suppress(ValueError):
            return reply.status, msgspec.json.decode(reply.body, type=Properties)
        return reply.status, Properties()

    def router_models(self) -> list[RouterModel] | None:
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(self._get("/models").body, type=_RouterModels).data
        return None

    def metrics(self, model: str | None = None) -> tuple[int | None, Metrics | None]:
        """Return the reply's status and the figures. `model` is one of a router's."""
        query = f"?model={quote(model, safe='')}&autoload=false" if model else ""
        reply = self._get(f"/metrics{query}")
        figures = dict(_METRIC.findall(reply.body.decode(errors="replace")))
        with contextlib.suppress(ValueError):
            return reply.status, msgspec.convert(figures, Metrics, strict=False)
        return reply.status, None

    def _get(self, path: str) -> Reply:
        """Try without a key first, so that only a server that wants one is sent any."""
        reply = self._request(path, {})
        for key in self._keys:
            if reply.status == HTTPStatus.UNAUTHORIZED:
                reply = self._request(path, {"Authorization": b"Bearer " + os.fsencode(key)})
        return reply

    def _request(self, path: str, headers: dict[str, bytes]) -> Reply:
        try:
            with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = self._connect()
                connection.request("GET", quote(self._address.prefix) + path, headers=headers)
                reply = connection.getresponse()
                return Reply(reply.status, reply.read(_REPLY_BYTES))
        except (OSError, http.client.HTTPException):
            return Reply(None)

    def _connect(self) -> socket.socket:
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        host = reachable_host(self._address.hosts[0])
        if host.endswith(".sock"):
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(left_s)
            connection.connect(host)
        else:
            connection = socket.create_connection((host, self._address.port), left_s)
        if not self._address.has_tls:
            return connection
        # The system has said whose socket this is, and the certificate is for another name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context.wrap_socket(connection)
