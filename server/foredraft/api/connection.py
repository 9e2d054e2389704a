"""An HTTP connection that is dropped when its client stops reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def dropping_stalled_clients(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn would wait for ever on a full write buffer, and ASGI has no way to abort."""

    class Connection(HttpToolsProtocol):
        _stall: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._stall = self.loop.call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            self._forget_stall()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget_stall()
            super().connection_lost(exc)

        def _forget_stall(self) -> None:
            if self._stall is not None:
                self._stall.cancel()

    return Connection
