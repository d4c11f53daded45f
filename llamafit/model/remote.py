"""Reads parts of a file on a web server, and turns network failures into short errors."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.pool import ThreadPool
from typing import TypeVar
from urllib.parse import urlsplit

from huggingface_hub import constants, errors, get_session, hf_raise_for_status
from huggingface_hub.utils import httpx

from llamafit.errors import AccessError, AllowanceError, InputError, LlamafitError, UnreachableError
from llamafit.text import without_credentials
from llamafit.units import HIGHEST_PORT

TIMEOUT_S = 20
_UNKNOWN_SIZE = 1 << 62
_CONNECTIONS = 8

T = TypeVar("T")
R = TypeVar("R")


def session() -> httpx.Client:
    try:
        client = get_session()
    except (ImportError, ValueError, OSError) as error:
        raise InputError(
            f"cannot set up the network: {without_credentials(str(error)).rstrip('.')}. "
            "Check ALL_PROXY, HTTPS_PROXY and SSL_CERT_FILE."
        ) from None
    if _check_port not in client.event_hooks["request"]:
        client.event_hooks["request"].append(_check_port)
    return client


def _check_port(request: httpx.Request) -> None:
    """Rejects a port that is out of range. The OS would wrap it around and connect to another."""
    port = request.url.port
    if port is not None and not 0 < port <= HIGHEST_PORT:
        url = without_credentials(str(request.url))
        raise InputError(f"{url} has port {port}. Ports go from 1 to {HIGHEST_PORT}.")


def same_origin(url: str, other: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(other)[:2]


@contextlib.contextmanager
def _quiet_client() -> Iterator[None]:
    """Temporarily turns off the hub client's telemetry and its log, which has signed URLs."""
    logger = logging.getLogger("huggingface_hub")
    level, telemetry_is_off = logger.level, constants.HF_HUB_DISABLE_TELEMETRY
    logger.setLevel(logging.CRITICAL)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        logger.setLevel(level)
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry_is_off


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the function's result for each item, in order, while several wait for the network."""
    # Unlike an executor, this pool does not make Ctrl-C wait for the requests under way.
    with _quiet_client(), ThreadPool(_CONNECTIONS) as pool:
        yield from pool.imap(function, items)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Replaces the hub client's errors, whose messages are long and may contain a signed URL."""
    try:
        with _quiet_client():
            yield
    except (httpx.InvalidURL, httpx.LocalProtocolError, UnicodeError):
        raise InputError(f"cannot ask for {what}: check its URL and the token.") from None
    except (httpx.HTTPError, ConnectionError, errors.LocalEntryNotFoundError) as error:
        wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        raise _short_error(what, (wrapped and error.__cause__) or error) from None


def _short_error(what: str, error: BaseException) -> LlamafitError:
    token = "set HF_TOKEN to a token that may read it"
    if isinstance(error, errors.GatedRepoError):
        return AccessError(f"{what} is gated. Accept its terms on its page, and {token}.")
    if not isinstance(error, errors.HfHubHTTPError):
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            cause = without_credentials(str(error))[:120]
            return UnreachableError(f"cannot connect to get {what} ({cause}). Check the network.")
        how = "timed out" if isinstance(error, httpx.TimeoutException) else "was dropped"
        return UnreachableError(f"the connection {how} while getting {what}. Try again.")
    status = error.response.status_code
    # The hub does not tell anonymous users whether a repository exists, and the client recognises
    # that response only from an https endpoint.
    anonymous = status == 401 and "Authorization" not in error.response.request.headers
    listing = "/api/models/" in error.response.url.path
    if isinstance(error, errors.RepositoryNotFoundError) or (anonymous and listing):
        return InputError(
            f"{what} does not exist, or is private. Check the spelling with `llamafit search`, or "
            f"{token}."
        )
    if status == 429:
        return UnreachableError(
            f"the rate limit was reached while getting {what}. Wait some minutes, or set HF_TOKEN."
        )
    if status == 402:
        return AllowanceError(
            f"your download allowance on Hugging Face is spent, so {what} was refused (HTTP 402). "
            "It counts the last 30 days: wait, or raise it in your account."
        )
    if status in (401, 403):
        return AccessError(
            f"access to {what} was refused (HTTP {status}). Check the token or link."
        )
    if status == 404:
        return InputError(f"{what} was not found (HTTP 404). Check the name.")
    return UnreachableError(f"the server answered HTTP {status} for {what}. Try again later.")


class RemoteFile:
    """A `Source` on a web server. If the server ignores Range, it streams a single response."""

    def __init__(self, url: str, name: str, headers: Mapping[str, str]) -> None:
        self.url, self.name, self._headers = url, name, dict(headers)
        self._reply: httpx.Response | None = None
        self._stream: Iterator[bytes] = iter(())
        self._buffer, self._buffer_offset, self._reply_end = b"", 0, 0
        self.size_bytes = _UNKNOWN_SIZE
        with explained(name):
            self._link = self._find_link()
            self._request(0, 1)

    def close(self) -> None:
        if self._reply:
            self._reply.close()

    def _find_link(self) -> str:
        """Return the link that the hub redirects to, so that later requests skip the redirect.

        The hub limits the rate of redirects. If it is asked with a Range header, it signs the link
        for that range alone, so this request has none."""
        reply = session().head(
            self.url, headers=self._headers, timeout=TIMEOUT_S, follow_redirects=False
        )
        return str(reply.next_request.url) if reply.next_request else self.url

    def _get(self, offset: int, count: int) -> httpx.Response:
        headers = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        if same_origin(self.url, self._link):  # the token is for the hub, not for its storage
            headers = self._headers | headers
        request = session().build_request("GET", self._link, headers=headers, timeout=TIMEOUT_S)
        return session().send(request, stream=True)

    def _request(self, offset: int, count: int) -> None:
        self.close()
        reply = self._get(offset, count)
        if reply.status_code == 403 and self._link != self.url:
            # The link has expired or does not cover this range. Ask for a new one for each range.
            reply.close()
            self._link = self.url
            reply = self._get(offset, count)
        self._reply = reply
        if reply.status_code != 416:  # an empty file gives 416
            hf_raise_for_status(reply)
        ranged = reply.status_code != 200
        total = reply.headers.get("Content-Range" if ranged else "Content-Length", "")
        total = total.rpartition("/")[2]
        self.size_bytes = int(total) if total.isdecimal() else self.size_bytes
        self._buffer, self._buffer_offset = b"", offset if ranged else 0
        self._reply_end = offset + count if ranged else _UNKNOWN_SIZE
        self._stream = reply.iter_bytes()

    def read(self, offset: int, count: int) -> bytes:
        with explained(self.name):
            if offset < self._buffer_offset or offset + count > self._reply_end:
                self._request(offset, count)
            pieces, start = [self._buffer], self._buffer_offset
            end = start + len(self._buffer)
            for piece in self._stream if end < offset + count else ():
                if end <= offset:
                    pieces, start = [], end
                pieces.append(piece)
                end += len(piece)
                # Read a range to its end, which frees the connection for the next request.
                is_range = self._reply_end != _UNKNOWN_SIZE
                if end > offset + count or (end == offset + count and not is_range):
                    break
        self._buffer, self._buffer_offset = b"".join(pieces)[offset - start :], min(offset, end)
        return self._buffer[:count]
