"""The running server, as the commands run, ps, stop and rm talk to it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from foredraft.bench.client import Server
from foredraft.cli.agents.serving import is_running, named_server
from foredraft.contracts.errors import ForedraftError


class Client(Server):
    @classmethod
    def found(cls, url: str | None, api_key: str | None) -> "Client | None":
        """The server at `url`, or else the one where `serve` listens, if there is one."""
        server = named_server(url, api_key)
        return cls(server.url, server.api_key) if url or is_running(server) else None

    @classmethod
    def required(cls, url: str | None, api_key: str | None) -> "Client":
        if client := cls.found(url, api_key):
            return client
        place = named_server(url, api_key).url.removesuffix("/v1")
        raise ForedraftError(f"No server is running at {place}. Start one, or name it with --url.")

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        with self._exchange("POST", route, json.dumps(body)) as (_, response):
            return json.loads(response.read())

    def events(self, route: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """Each event's data, as it arrives. Closing the iterator cancels the request."""
        with self._exchange("POST", route, json.dumps({**body, "stream": True})) as (_, response):
            for line in response:
                name, _, data = line.partition(b":")
                if name == b"data" and data.strip() != b"[DONE]":
                    event = json.loads(data)
                    if fault := event.get("error"):
                        raise ForedraftError(fault["message"] if isinstance(fault, dict) else fault)
                    yield event
