"""The protocol of a logits processor."""

from collections.abc import Sequence
from typing import Protocol

from foredraft.sampling.rows import Row


class LogitsProcessor(Protocol):
    """One choice's processor. It gets `process`, then `commit`, once for each token generated.

    It never sees a draft, so it may keep any state and needs no way to roll back.
    """

    def process(self, logits: Row) -> Row | None:
        """Changes the row in place, or returns a new one. -inf bans a token."""

    def commit(self, token: int) -> None:
        """Learns which token was sampled from that row."""


class Previewing(LogitsProcessor, Protocol):
    """A built-in processor that can also steer a draft model, leaving no trace of it."""

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        """Does in place what `process` would do after the uncommitted tokens `ahead`."""
