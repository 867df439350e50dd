"""One repository, served on loopback to the real huggingface_hub."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock, patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import _http

UNHELD_COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.asked = {}, []
        self.commits = {"main": "a" * 40, "v2": "b" * 40}
        self.earlier = {}  # the files of each commit that main has left
        self.failing = {}  # a part of a path, and the status and error code to answer it with
        self.unheld = []  # files of a newer commit, which a mirror lists but does not serve

    def offline(self):
        return patch.object(constants, "HF_HUB_OFFLINE", True)

    def push(self, files):
        """Move main to a new commit with these files."""
        self.earlier[self.commits["main"]], self.files = self.files, files
        self.commits["main"] = f"{len(self.earlier):040x}"
        return self.commits["main"]

    def files_at(self, revision):
        return {} if revision == UNHELD_COMMIT else self.earlier.get(revision, self.files)

    def answer(self, path):
        self.asked.append(path)
        for part, (status, code) in self.failing.items():
            if part in path:
                return status, {"X-Error-Code": code or ""}, b""
        match path.split("/")[1:]:
            case ["api", "models", owner, name, "revision", revision]:
                siblings = [{"rfilename": file} for file in (*self.files, *self.unheld)]
                commit = UNHELD_COMMIT if self.unheld else self.commits.get(revision, revision)
                info = {"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}
                return 200, {}, json.dumps(info).encode()
            case ["api", "models", _, _, "tree", revision] if revision != UNHELD_COMMIT:
                tree = [
                    {"type": "file", "path": file, "size": len(data), "oid": digest(file, data)}
                    for file, data in self.files_at(revision).items()
                ]
                return 200, {}, json.dumps(tree).encode()
            case [_, _, "resolve", revision, *parts] if (file := "/".join(parts)) in self.files_at(revision):
                data = self.files_at(revision)[file]
                headers = {"X-Repo-Commit": self.commits.get(revision, revision), "ETag": digest(file, data)}
                return 200, headers, data
        return 404, {"X-Error-Code": "EntryNotFound"}, b""


def digest(file, data):
    return hashlib.sha1(file.encode() + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache, monkeypatch):
    with MockHub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", Mock(wraps=_http.time, sleep=Mock()))  # its waits between retries
        monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
