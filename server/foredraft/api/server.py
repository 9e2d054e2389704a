"""Runs the server: listen, bring up the models, serve, and drain on a signal."""

import asyncio
import contextlib
import errno
import gc
import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from foredraft.api.app import create_app
from foredraft.api.logs import configure_logging
from foredraft.api.services import Services
from foredraft.api.serving.tokenizers import TokenizerPool
from foredraft.api.settings import ServerSettings
from foredraft.catalog.catalog import Catalog
from foredraft.catalog.progress import OnProgress
from foredraft.contracts.errors import DownloadCancelledError, SettingsError
from foredraft.contracts.recipe import Recipe
from foredraft.platform import event_loop
from foredraft.workers.pool import ModelPool
from foredraft.workers.settings import DEFAULT_ENGINE_FACTORY

_log = logging.getLogger("foredraft.server")

ProgressDisplay = Callable[[], AbstractContextManager[OnProgress | None]]

# Longer than balancers keep an idle connection, so that they never reuse one as it closes.
_KEEP_ALIVE_SECONDS = 120
_LAST_WRITES_SECONDS = 3


def run_server(
    models: Sequence[str],
    settings: ServerSettings,
    catalog: Catalog,
    *,
    engine_factory: str = DEFAULT_ENGINE_FACTORY,
    progress: ProgressDisplay = contextlib.nullcontext,
) -> None:
    """Call it from the main thread. It returns after SIGTERM or SIGINT.

    `engine_factory` is a "module:function" that each model's process calls with its `ModelSpec`.
    """
    configure_logging(settings)
    if keys := [each.name + " (admin)" * each.is_admin for each in settings.callers.values()]:
        _log.info("API keys: %s", ", ".join(keys))
    entries = [catalog.resolve(model) for model in models or catalog.startup_models()]
    if not entries:
        meaning = f"; `default` means {catalog.default_name}" if catalog.default_name else ""
        _log.info("Models on disk load at their first request%s", meaning)
    for entry in entries:
        for warning in entry.warnings:
            _log.warning("%s: %s", entry.path or entry.id, warning)
    for broken in catalog.faults():
        _log.warning("Skipping a recipe: %s", broken.message)
    pool = ModelPool(catalog, settings.pool(engine_factory), [entry.recipe for entry in entries])
    services = Services(settings, catalog, pool, TokenizerPool(settings.max_queue))
    with _listen(settings) as listener:
        event_loop.run(_Run(services, progress).main(listener))


def _listen(settings: ServerSettings) -> socket.socket:
    host, port = settings.host, settings.port
    if not settings.on_loopback and not settings.callers:
        raise SettingsError(
            f"Serving on {host} lets other machines in, so it needs an API key. "
            "Set --api-key, FOREDRAFT_API_KEY or --api-key-file."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingsError(f"Port {port} is in use. Choose another with --port.") from None
        raise SettingsError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to `_Run`, which keeps the probes answering while it drains."""
        yield


class _Run:
    def __init__(self, services: Services, progress: ProgressDisplay) -> None:
        self._services = services
        self._progress = progress
        self._signals = 0
        self._closing = False
        self._stopping = asyncio.Event()

    async def main(self, listener: socket.socket) -> None:
        with event_loop.on_stop_signals(self._on_signal):
            await self._serve(listener)

    async def _serve(self, listener: socket.socket) -> None:
        http = _HttpServer(self._config())
        serving = asyncio.create_task(http.serve([listener]))
        serving.add_done_callback(lambda _: self._stopping.set())
        starting = asyncio.create_task(self._start(_url(listener)))
        await self._stopping.wait()
        starting.cancel()
        await self._drain()
        self._closing = True
        await self._services.pool.close()
        http.should_exit = True
        await serving
        with contextlib.suppress(asyncio.CancelledError):
            await starting

    def _config(self) -> uvicorn.Config:
        return uvicorn.Config(
            create_app(self._services),
            http=dropping_stalled_clients(self._services.settings.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
        )

    def _on_signal(self) -> None:
        self._signals += 1
        if self._closing:
            self._services.pool.kill()
        self._stopping.set()

    async def _start(self, url: str) -> None:
        _log.info("Listening on %s", url)
        pool = self._services.pool
        try:
            for recipe in list(pool.served.values()):
                if pool.is_starting(recipe.model_name):
                    await self._download(recipe)
            await pool.load_served()
        except Exception:
            self._stopping.set()
            raise
        # What exists now lasts, and a full collection over it would stall every stream.
        gc.collect()
        gc.freeze()
        self._services.phase = "serving"
        _log.info("Ready: the API is at %s/v1 and the web UI at %s/", url, url)

    async def _download(self, recipe: Recipe) -> None:
        pool, download = self._services.pool, self._services.downloads.start(recipe)
        try:
            with self._progress() as show:
                async for reports in download.progress():
                    if not pool.is_starting(recipe.model_name):
                        break
                    if show is not None:
                        for report in reports:
                            show(report)
        except DownloadCancelledError:
            await pool.unload(recipe.model_name)

    async def _drain(self) -> None:
        services = self._services
        was_serving, services.phase = services.phase == "serving", "draining"
        limit = services.settings.drain_timeout
        deadline = time.monotonic() + limit

        def running() -> int:
            held = sum(status.requests for status in services.pool.statuses())
            return held + services.tokenizers.queued.total()

        if was_serving and running():
            _log.info("Draining %d requests for up to %g s; signal again to stop", running(), limit)
        while was_serving and running() and self._signals < 2 and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        _log.info("Stopping once the models have written their disk caches; signal again to skip")


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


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
