"""An OpenAI-compatible server on loopback that notes what it is sent."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def events(*chunks):
    return [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks]


def delta(text):
    return {"choices": [{"delta": {"content": text}}]}


FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def usage(completion_tokens):
    return {"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": completion_tokens}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.path == "/v1/models" else 404, b'{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "key": self.headers["Authorization"]})
        text = body["messages"][-1]["content"]
        if "[meet]" in text:
            self.server.meeting.wait(60)
        if "[fail]" in text:
            self.answer(500, b'{"error": {"message": "out of \\u001b[2Jmemory"}}')
        else:
            self.answer(200, b"".join(events(delta("a"), delta("b"), FINISH, usage(3))))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_server():
    """A prompt with `[fail]` gets a 500. One with `[meet]` waits until three are in flight."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests = []
        server.meeting = threading.Barrier(3)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
