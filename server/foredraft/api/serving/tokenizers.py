"""Waits for the prompt processes off the event loop, so that a long prompt stalls no stream."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from foredraft.contracts.errors import OverloadedError
from foredraft.platform import libraries

T = TypeVar("T")

_THREADS = 4
# Tokenizing takes some 60 bytes for each byte of text. Large bodies therefore go one at a time,
# on a thread of their own, where they keep no ordinary request waiting.
_LARGE_BODY_BYTES = 256_000


class TokenizerPool:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        # By the name of the API key.
        self.queued: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(_THREADS, "tokenizers")
        self._large_thread = ThreadPoolExecutor(1, "tokenizers-large")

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
                threads.submit(libraries.return_freed_memory)
