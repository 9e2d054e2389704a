"""The running server, as the commands run, ps, stop and rm talk to it."""

from foredraft.bench.client import Server
from foredraft.cli.agents.endpoints import is_running, named_server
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
        place = named_server(url, api_key).root
        raise ForedraftError(f"No server is running at {place}. Start one, or name it with --url.")
