"""Waits for the prompt processes off the event loop, so that a long prompt stalls no stream."""

import asyncio
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from foredraft import platform
from foredraft.chat.process import PromptProcess
from foredraft.contracts.errors import ForedraftError, OverloadedError
from foredraft.workers.open_model import OpenModel

T = TypeVar("T")

_THREADS = 4
# Tokenizing takes some 60 bytes for each byte of text. Large bodies therefore go one at a time,
# on a thread of their own, where they keep no ordinary request waiting.
_LARGE_BODY_BYTES = 256_000


@dataclass(frozen=True)
class ChatSupport:
    # None if the model cannot chat, or its template could not be read yet.
    tool_format: str | None
    degraded: tuple[str, ...] = ()


class Tokenizing:
    """The methods that take a model block: call them inside `run`."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self.queued = 0
        self._threads = ThreadPoolExecutor(_THREADS, "tokenizing")
        self._large_thread = ThreadPoolExecutor(1, "tokenizing-large")
        # A process lasts as long as any open model that has its file and its template.
        self._users: WeakKeyDictionary[OpenModel, PromptProcess] = WeakKeyDictionary()
        self._processes: WeakValueDictionary[object, PromptProcess] = WeakValueDictionary()
        self._lock = threading.Lock()

    async def run(self, work: Callable[[], T], body_bytes: int = 0) -> T:
        if self.queued >= self._max_queue:
            raise OverloadedError(
                f"The queue is full: the limit is {self._max_queue} requests (--max-queue). "
                "Try again shortly."
            )
        self.queued += 1
        threads = self._large_thread if body_bytes > _LARGE_BODY_BYTES else self._threads
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self.queued -= 1
            if threads is self._large_thread:
                threads.submit(platform.return_freed_memory)

    def process(self, model: OpenModel) -> PromptProcess:
        with self._lock:
            if model not in self._users:
                options, sees = model.recipe.recipe_options, model.spec.mmproj_path is not None
                kwargs = json.dumps(options.chat_template_kwargs)
                key = (model.name, model.files[0], options.chat_template, kwargs, sees)
                self._users[model] = self._processes.setdefault(key, PromptProcess(model))
            return self._users[model]

    def prompter(self, model: OpenModel) -> PromptProcess:
        """The model's process, with its template read. Raises if that is unusable."""
        process = self.process(model)
        _ = process.traits
        return process

    def encode(
        self,
        model: OpenModel,
        texts: Sequence[str],
        *,
        special: bool = False,
        context_size: int | None = None,
    ) -> list[list[int]]:
        """A text that is far too long for `context_size` is refused before it is all read."""
        return self.process(model).encode(texts, special=special, context_size=context_size)

    def describe(self, model: OpenModel) -> ChatSupport:
        """Starts the model's process too, which spares the first request the wait."""
        try:
            if model.task != "generate":
                self.encode(model, [""])
                return ChatSupport(None)
            traits = self.process(model).traits
            return ChatSupport(traits.format.name, traits.shortcomings)
        except OverloadedError:
            # It passes, and the first request starts the process.
            return ChatSupport(None)
        except ForedraftError as error:
            return ChatSupport(None, (f"It can serve /v1/completions only: {error}",))

    def close(self) -> None:
        with self._lock:
            processes = list(self._processes.values())
        for process in processes:
            process.close()
