"""A loopback stand-in for the Hugging Face hub, and for the storage that it redirects to.

Like the hub, it signs a link for the range of the request, if that has one.
"""

import contextlib
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE = 3


@dataclass
class Link:
    range: str | None
    uses: int = 0


class Hub:
    def __init__(self):
        self.repos = {}  # name: {path in the repository: local file}
        self.gated = set()
        self.rate_limited = self.ignores_ranges = self.drops_downloads = False
        self.link_uses = None  # after so many requests a link has expired; None: never
        self.requests = []  # ("hub" or "storage", method, path, Authorization)
        self.sent_bytes = 0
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

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        token = self.headers.get("Authorization")
        hub.requests.append((self.server.role, self.command, url.path, token))
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve|blob)/[^/]+/?(.*)"
        repo, kind, path = re.fullmatch(pattern, unquote(url.path)).groups()
        files = hub.repos.get(repo)
        if hub.rate_limited:
            self.reply(429, {"RateLimit": '"api";r=0;t=300'})
        elif files is None:
            self.reply(404, {"X-Error-Code": "RepoNotFound"}) if token else self.reply(401)
        elif kind == "tree":
            self.list_page(files, int(parse_qs(url.query).get("cursor", ["0"])[0]), url.path)
        elif path not in files:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif kind == "blob" and not self.may_use(parse_qs(url.query).get("link")):
            self.reply(403)
        elif kind == "blob":
            self.send_file(files[path])
        elif repo in hub.gated and not token:
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            hub.links.append(Link(self.headers.get("Range")))
            query = f"signature=s3cret&link={len(hub.links) - 1}"
            headers = {
                "Location": f"{hub.storage_url}/{repo}/blob/x/{quote(path)}?{query}",
                "X-Repo-Commit": COMMIT,
                "X-Linked-Etag": f'"{hashlib.sha256(path.encode()).hexdigest()}"',
                "X-Linked-Size": os.path.getsize(files[path]),
            }
            self.reply(302, headers)

    do_HEAD = do_GET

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
        self.wfile.write(body)

    def list_page(self, files, start, path):
        entries = [{"type": "directory", "path": "docs", "size": 0, "oid": "0"}]
        entries += [
            {"type": "file", "path": name, "size": os.path.getsize(local), "oid": "0"}
            for name, local in sorted(files.items())
        ]
        link = f'<{self.server.hub.url}{path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": link} if entries[start + PAGE :] else {}
        self.reply(200, headers, json.dumps(entries[start : start + PAGE]).encode())

    def send_file(self, local):
        hub, size = self.server.hub, os.path.getsize(local)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end, status, headers = 0, size, 200, {}
        if wanted and not hub.ignores_ranges:
            start, end, status = int(wanted[1]), min(int(wanted[2] or size) + 1, size), 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.reply(status, headers | {"Content-Length": end - start})
        if hub.drops_downloads and not (wanted and wanted[2]):
            end, self.close_connection = min(end, max(start, size // 2)), True
        with open(local, "rb") as file:
            file.seek(start)
            while self.command == "GET" and (chunk := file.read(min(1 << 16, end - file.tell()))):
                self.wfile.write(chunk)
                hub.sent_bytes += len(chunk)
