"""A client that costs little, and reads a reply of any dialect down to its content."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

PATIENCE = 900
_ENDINGS = ("response.completed", "response.incomplete", "message_stop")


@dataclass
class Ending:
    """`error` is the server's message. With neither it nor `whole`, the reply was cut off."""

    status: int
    text: str = ""
    whole: bool = False
    error: str = ""
    # The reply, or a stream's last event.
    last: Any = field(default=None, repr=False)


class Client:
    """One connection, for one thread."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)

    def send(self, path: str, body: Json | bytes | None, key: str, method: str = "") -> None:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        self._connection.request(method, path, data, {"Authorization": f"Bearer {key}"})

    def ask(self, path: str, body: Json | bytes | None, key: str, method: str = "") -> Ending:
        self.send(path, body, key, method)
        response = self._connection.getresponse()
        content, kind = response.read(), response.headers.get_content_type()
        if kind == "text/plain":
            return Ending(response.status, whole=True)
        if kind == "application/json":
            return read_events(response.status, [json.loads(content)], streamed=False)
        lines = (line.removeprefix(b"data: ") for line in content.splitlines())
        return read_events(response.status, [json.loads(x) for x in lines if x.startswith(b"{")])

    def status(self, path: str, body: bytes) -> tuple[int, str]:
        """With an error's message. It does not parse a reply, which may be huge."""
        # A server that refuses a body by its declared length may not read the rest.
        with contextlib.suppress(ConnectionError):
            self.send(path, body, "")
        response = self._connection.getresponse()
        content = response.read()
        failed = response.status != 200
        return response.status, json.loads(content)["error"]["message"] if failed else ""

    def leave(self, lines: int) -> None:
        """Hangs up after so many lines of the reply."""
        if lines:
            response = self._connection.getresponse()
            for _ in range(lines):
                response.readline()
        self.close()

    def close(self) -> None:
        self._connection.close()


def read_events(status: int, events: list[Any], *, streamed: bool = True) -> Ending:
    ending = Ending(status, whole=not streamed and status == 200)
    for event in events:
        ending.last = event
        if not isinstance(event, dict):
            continue
        inner = event.get("response")
        if error := event.get("error") or (isinstance(inner, dict) and inner.get("error")):
            message = error if isinstance(error, str) else error["message"]
            return Ending(503 if status == 200 else status, ending.text, error=message)
        ending.text += "".join(filter(None, _texts(event)))
        ending.whole |= (
            event.get("type") in _ENDINGS
            or True in (event.get("done"), event.get("stop"))
            or any(choice["finish_reason"] for choice in event.get("choices", ()))
        )
    return ending


def _texts(event: Json) -> Iterator[str | None]:
    for choice in event.get("choices", ()):
        yield choice.get("text") or (choice.get("delta") or choice.get("message", {})).get(
            "content"
        )
    kind, content = event.get("type"), event.get("content")
    if kind == "response.output_text.delta":
        yield event["delta"]
    elif kind == "content_block_delta":
        yield event["delta"].get("text")
    elif kind == "message":
        yield from (block.get("text") for block in event["content"])
    elif "done" in event:
        yield event["message"]["content"] if "message" in event else event["response"]
    elif isinstance(content, str):
        yield content
    for item in event.get("output", ()):
        yield from (part["text"] for part in item["content"])
