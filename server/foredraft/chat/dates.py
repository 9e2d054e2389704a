"""Keeps each conversation's date, since a new one would put all that follows out of the cache."""

import hashlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from foredraft.chat.conversation import Conversation

# A conversation that is taken up again after this long is told the new date.
IDLE_SECONDS = 12 * 3600
_MAX_REQUESTS = 10_000


class ConversationDates:
    """A request goes on from an earlier one if it has its user messages, and then a reply."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        # By request: when its conversation began, and when it came. The least recent is first.
        self._times: dict[bytes, tuple[float, float]] = {}
        self._lock = threading.Lock()

    def dated(self, conversation: Conversation, cache_salt: str) -> Conversation:
        digest, answered = hashlib.sha256(cache_salt.encode()), []
        for after, message in enumerate(conversation.messages, 1):
            # A last reply is only begun.
            if message.role == "assistant" and after < len(conversation.messages):
                answered.append(digest.digest())
            if message.role == "user":
                digest.update(ascii(message.content).encode())
        key, now = digest.digest(), self._clock()
        with self._lock:
            known = (self._times[each] for each in reversed(answered) if each in self._times)
            began, seen = next(known, (now, now))
            began = now if now - seen > IDLE_SECONDS else began
            self._times.pop(key, None)
            self._times[key] = began, now
            if len(self._times) > _MAX_REQUESTS:
                del self._times[next(iter(self._times))]
        return replace(conversation, began=began)
