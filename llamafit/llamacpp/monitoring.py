"""Asks a running llama-server how it is, at /props, /metrics and a router's /models.

None of the three loads a model. On older builds /metrics wakes a sleeping one, so the caller
decides whether to ask for it.
"""

import contextlib
import http.client
import os
import socket
import ssl
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct

from llamafit.llamacpp.address import Address, reachable_host
from llamafit.llamacpp.metrics import Metrics, parse_metrics

_REPLY_BYTES = 1 << 24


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
        return reply.status, parse_metrics(reply.body.decode(errors="replace"))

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
