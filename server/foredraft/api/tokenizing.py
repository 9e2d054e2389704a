"""Renders and tokenizes off the event loop, so that a long prompt stalls no stream."""

import asyncio
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakKeyDictionary

from foredraft.chat.prompter import Prompter
from foredraft.contracts.errors import OverloadedError
from foredraft.workers.opening import OpenModel

T = TypeVar("T")

_THREADS = 4
# Tokenizing takes some 60 bytes for each byte of text. Large bodies therefore go one at a time,
# on a thread of their own, where they keep no ordinary request waiting.
_LARGE_BODY_BYTES = 256_000
# glibc keeps freed memory for the thread that used it unless told otherwise.
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Tokenizing:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self.queued = 0
        self._threads = ThreadPoolExecutor(_THREADS, "tokenizing")
        self._large_thread = ThreadPoolExecutor(1, "tokenizing-large")
        self._prompters: WeakKeyDictionary[OpenModel, Prompter] = WeakKeyDictionary()
        self._making_prompter = threading.Lock()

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
            if threads is self._large_thread and _MALLOC_TRIM is not None:
                threads.submit(_MALLOC_TRIM, 0)

    def prompter(self, model: OpenModel) -> Prompter:
        """Blocks: call it inside `run`."""
        with self._making_prompter:
            if model not in self._prompters:
                options = model.recipe.recipe_options
                self._prompters[model] = Prompter(
                    model.vocabulary,
                    options.chat_template or model.vocabulary.chat_template,
                    options.chat_template_kwargs,
                )
            return self._prompters[model]
