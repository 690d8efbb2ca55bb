"""A Hugging Face Hub on loopback, for the faults that the real one does not show on request."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "org/model"


def _is_large(path):
    return path.endswith((".safetensors", ".bin"))


def _git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _digest(path, content):
    return hashlib.sha256(content).hexdigest() if _is_large(path) else _git_hash(content)


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.main = None
        self.requests = []
        self.downloads = []  # (path, first byte)
        self.token = None  # set to gate the repository
        self.served_instead = {}  # path: wrong content
        self.listed_sizes = {}  # path: the size to list, for a file too large to hold
        self.statuses = {}  # a path, "revision" or "tree": statuses to answer with first
        self.silences = {}  # the same: how many requests get no answer at all
        self.retry_after = None  # the header of those statuses
        self.drop_every = None  # bytes of a file to send on each connection
        self.page_size = 1000
        self.stall_at = {}  # path: bytes to send before hanging until `resume`
        self.drop_at = {}  # path: bytes to send before hanging up, once
        self.resume = threading.Event()
        self.honours_ranges = True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    @contextmanager
    def away(self):
        """Cut the transfers that stall, and refuse every connection until the block ends."""
        self.shutdown()
        self.socket.close()
        self.resume.set()
        try:
            yield
        finally:
            self.socket = socket.create_server(self.server_address)
            self.__enter__()

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def publish(self, files):
        self.main = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def forget_traffic(self):
        self.requests.clear()
        self.downloads.clear()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        route = re.fullmatch(
            rf"(?:/api/models)?/{REPO}(?:-draft)?/(revision|tree|resolve)/([^/]+)/?(.*)", path
        )
        if route is None:
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        subject = name if kind == "resolve" else kind
        if self.command == "GET" and hub.silences.get(subject):
            hub.silences[subject] -= 1
            return self.rfile.read()  # until the client hangs up
        if self.command == "GET" and hub.statuses.get(subject):
            headers = {"Retry-After": hub.retry_after} if hub.retry_after else {}
            return self._send(hub.statuses[subject].pop(0), headers=headers)
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if kind == "revision":
            return self._send(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if kind == "tree":
            return self._send_page([_listed(*file, allowed, hub.listed_sizes) for file in files.items()])
        if not allowed:
            return self._send(401, headers={"X-Error-Code": "GatedRepo"})
        return self._send_file(commit, name, files[name])

    do_HEAD = do_GET

    def _send_page(self, entries):
        hub, url = self.server, urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + hub.page_size
        more = {"Link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'} if entries[end:] else {}
        return self._send(200, json.dumps(entries[start:end]).encode(), more)

    def _send_file(self, commit, name, content):
        hub = self.server
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(name, content)}"'}
        if self.command == "HEAD":
            return self._send(200, content, headers, limit=0)
        content = hub.served_instead.get(name, content)
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(wanted[1]) if wanted and hub.honours_ranges else 0
        hub.downloads.append((name, start))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        stall = hub.stall_at.pop(name, None)
        limit = stall or hub.drop_at.pop(name, hub.drop_every)
        self._send(206 if start else 200, content[start:], headers, limit)
        return stall and hub.resume.wait(60)

    def _send(self, status, body=b"", headers=None, limit=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:limit])


def _listed(path, content, allowed, sizes):
    size = sizes.get(path, len(content))
    entry = {"type": "file", "path": path, "size": size, "oid": _git_hash(content)}
    if _is_large(path):
        digest = _digest(path, content) if allowed else "*" * 64
        entry["lfs"] = {"oid": digest, "size": size, "pointerSize": 130}
    return entry
