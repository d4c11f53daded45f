"""A loopback stand-in for the Hugging Face hub, and for the storage that it redirects to.

It follows the hub's documentation and the source of its client:

- A search finds its text in a repository's name. With `expand`, an entry has only those fields.
- Lists come in pages, with a `Link` header.
- A file's `X-Linked-Etag` is its SHA-256, and its link is signed for the range of the request.
- Errors have `X-Error-Code`, and an anonymous user cannot tell a missing repository from a private.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

_SORTS = ("downloads", "likes", "trendingScore", "createdAt", "lastModified")
_MOST_HASHED_BYTES = 1 << 28


@dataclass
class Link:
    range: str | None
    uses: int = 0


@functools.cache
def file_hash(local):
    """No test downloads one of the large files, so their paths stand in for their bytes."""
    if os.path.getsize(local) > _MOST_HASHED_BYTES:
        return hashlib.sha256(os.fsencode(local)).hexdigest()
    with open(local, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Hub:
    def __init__(self):
        self.repos = {}  # name: {path in the repository: local file}
        self.about = {}  # name: fields such as `downloads`, `trendingScore` and `pipeline_tag`
        self.commit = "c0ffee" + "0" * 34
        self.gated = set()
        self.rate_limited = self.allowance_is_spent = self.ignores_ranges = False
        self.drops_at = None  # no download gets past this byte; headers are read all the same
        self.latency_s = 0
        self.page_size = 3
        self.searches = []  # the query of each
        self.link_uses = None  # after so many requests a link has expired; None: never
        self.requests = []  # ("hub" or "storage", method, path, Authorization)
        self.sent_bytes = 0
        self.lock = threading.Lock()
        self.links = []  # by the number in its signature
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in "12"]
        for server, role in zip(self._servers, ("hub", "storage"), strict=True):
            server.hub, server.role = self, role
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.storage_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def stop(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        token = self.headers.get("Authorization")
        hub.requests.append((self.server.role, self.command, url.path, token))
        time.sleep(hub.latency_s)
        if hub.rate_limited:
            return self.reply(429, {"RateLimit": '"api";r=0;t=300'})
        if url.path == "/api/models":
            return self.search(parse_qs(url.query))
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)/(refs|tree|resolve|blob)(?:/[^/]+/?(.*))?"
        repo, kind, path = re.fullmatch(pattern, unquote(url.path)).groups()
        files = hub.repos.get(repo)
        if files is None:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"}) if token else self.reply(401)
        if kind == "refs":
            return self.reply_json({"branches": [{"name": "main", "targetCommit": hub.commit}]})
        if kind == "tree":
            return self.list_page(files, parse_qs(url.query), url.path)
        if path not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            return self.resolve(repo, path, token)
        if not self.may_use(parse_qs(url.query).get("link")):
            return self.reply(403)
        return self.send_file(files[path])

    do_HEAD = do_GET

    def search(self, query):
        hub = self.server.hub
        hub.searches.append(query)
        (sort,), (text,) = query.get("sort", ["trendingScore"]), query.get("search", [""])
        if sort not in _SORTS:
            return self.reply(400, {"X-Error-Message": "Invalid sort parameter"})
        entries = []
        for name, files in hub.repos.items():
            tags = ["gguf"] if any(path.endswith(".gguf") for path in files) else []
            if text.lower() in name.lower() and set(query.get("filter", ())) <= set(tags):
                entries.append({"id": name, "downloads": 0, **hub.about.get(name, {})})
        entries.sort(key=lambda entry: -entry.get(sort, 0))
        if fields := query.get("expand"):
            entries = [{k: v for k, v in e.items() if k in ("id", *fields)} for e in entries]
        return self.reply_json(entries[: int(query.get("limit", [1000])[0])])

    def resolve(self, repo, path, token):
        hub = self.server.hub
        if repo in hub.gated and not token:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if hub.allowance_is_spent:
            return self.reply(402, {"X-Error-Code": "EgressLimitReached"})
        with hub.lock:
            hub.links.append(Link(self.headers.get("Range")))
            query = f"signature=s3cret&link={len(hub.links) - 1}"
        headers = {
            "Location": f"{hub.storage_url}/{repo}/blob/x/{quote(path)}?{query}",
            "X-Repo-Commit": hub.commit,
            "X-Linked-Etag": f'"{file_hash(hub.repos[repo][path])}"',
            "X-Linked-Size": os.path.getsize(hub.repos[repo][path]),
        }
        return self.reply(302, headers)

    def may_use(self, numbers):
        if not numbers:  # a plain URL, which the hub did not sign
            return True
        hub = self.server.hub
        link = hub.links[int(numbers[0])]
        link.uses += 1
        has_expired = hub.link_uses is not None and link.uses > hub.link_uses
        return link.range in (None, self.headers.get("Range")) and not has_expired

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def reply_json(self, value, headers=None):
        self.reply(200, headers, json.dumps(value).encode())

    def list_page(self, files, query, path):
        start = int(query.get("cursor", ["0"])[0])
        entries = [{"type": "directory", "path": "docs", "size": 0, "oid": "0" * 40}]
        for name, local in sorted(files.items()):
            size = os.path.getsize(local)
            lfs = {"oid": file_hash(local), "size": size, "pointerSize": 134}
            entries.append(
                {"type": "file", "path": name, "size": size, "oid": "0" * 40, "lfs": lfs}
            )
        page = self.server.hub.page_size
        link = f'<{self.server.hub.url}{path}?recursive=true&cursor={start + page}>; rel="next"'
        headers = {"Link": link} if entries[start + page :] else {}
        self.reply_json(entries[start : start + page], headers)

    def send_file(self, local):
        hub, size = self.server.hub, os.path.getsize(local)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end, status, headers = 0, size, 200, {}
        if wanted and not hub.ignores_ranges:
            start, end, status = int(wanted[1]), min(int(wanted[2] or size) + 1, size), 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.reply(status, headers | {"Content-Length": end - start, "Accept-Ranges": "bytes"})
        if hub.drops_at is not None and end == size:
            end, self.close_connection = max(start, hub.drops_at), True
        with open(local, "rb") as file:
            file.seek(start)
            while self.command == "GET" and (chunk := file.read(min(1 << 16, end - file.tell()))):
                self.wfile.write(chunk)
                hub.sent_bytes += len(chunk)
