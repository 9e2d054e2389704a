"""Waits for the prompt processes off the event loop, so that a long prompt stalls no stream."""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Callable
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


class TokenizerPool:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        # By the name of the API key.
        self.queued: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(_THREADS, "tokenizers")
        self._large_thread = ThreadPoolExecutor(1, "tokenizers-large")
        # A process lasts as long as any open model that has its file and its template.
        self._users: WeakKeyDictionary[OpenModel, PromptProcess] = WeakKeyDictionary()
        self._processes: WeakValueDictionary[object, PromptProcess] = WeakValueDictionary()
        self._lock = threading.Lock()

    async def run(self, work: Callable[[], T], key: str, body_bytes: int) -> T:
        if self.queued[key] >= self._max_queue:
            raise OverloadedError(
                f"The queue is full: the limit is {self._max_queue} requests (--max-queue). "
                "Try again shortly."
            )
        self.queued[key] += 1
        threads = self._large_thread if body_bytes > _LARGE_BODY_BYTES else self._threads
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self.queued[key] -= 1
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

    def describe(self, model: OpenModel) -> ChatSupport:
        """Blocks. It starts the model's process too, which spares the first request the wait."""
        try:
            if model.task != "generate":
                self.process(model).encode([""])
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
