"""A Hugging Face Hub on loopback, which the real client downloads from."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.claimed_sizes = {}
        # Anyone may list these, and nobody download from them.
        self.gated = set()
        self.requests = []
        self.downloads = []
        self.bytes_sent = 0
        # "stall" sends half a file and waits for `resume`; "short" ends cleanly after half.
        self.fault = None
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def handle_error(self, request, client_address):
        """Tests kill the client on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlparse(self.path).path).lstrip("/")
        hub.requests.append(path)
        if path == "api/models":
            return self.search(parse_qs(urlparse(self.path).query)["search"][0])
        repo, _, name = path.removeprefix("api/models/").partition(f"/resolve/{COMMIT}/")
        if repo.removesuffix("/auth-check") in hub.gated and (name or repo not in hub.gated):
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if repo not in hub.repos:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        if not name:
            siblings = [
                {"rfilename": file, "size": hub.claimed_sizes.get(file, len(data))}
                for file, data in files.items()
            ]
            listing = {
                "id": repo,
                "sha": COMMIT,
                "siblings": siblings,
                "gated": repo in hub.gated and "manual",
            }
            return self.answer(200, json.dumps(listing).encode(), {})
        data = files[name]
        headers = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            if name in hub.claimed_sizes:
                token = f'<{hub.url}/token>; rel="xet-auth"'
                size = str(hub.claimed_sizes[name])
                headers |= {"X-Linked-Size": size, "X-Xet-Hash": "b" * 64, "Link": token}
            return self.answer(200, data, headers)
        hub.downloads.append(name)
        start, size = int(self.headers.get("Range", "0").strip("bytes=-")), len(data)
        if start:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        data = data[start : size // 2 if hub.fault == "short" else size]
        hub.bytes_sent += len(data)
        return self.answer(206 if start else 200, data, headers)

    do_HEAD = do_GET

    def search(self, words):
        hub = self.server
        found = [
            {"id": repo, "downloads": 1000 * len(files), "gated": repo in hub.gated and "manual"}
            for repo, files in hub.repos.items()
            if all(word in repo.lower() for word in words.lower().split())
        ]
        self.answer(200, json.dumps(found).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[: len(body) // 2])
        if self.server.fault == "stall" and "ETag" in headers:
            self.server.stalled.set()
            self.server.resume.wait(300)
        self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
