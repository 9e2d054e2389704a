"""What the engine reports about a request.

Each choice yields any number of `Delta`s and then one `Finished`, also when it is cancelled.
A `Failed` ends the whole request in their place.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Literal

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.speculation_stats import SpeculationStats

FinishReason = Literal["stop", "length", "cancelled"]
# The KV pool itself, host memory, or the disk.
CacheTier = Literal["device", "host", "disk"]
# The prompt differs; the cache lost it; it had no state to resume from; a setting ruled it out.
MissReason = Literal["changed", "evicted", "no_checkpoint", "settings"]

# The `source` of a token that no drafter had proposed.
FROM_MODEL = "model"

_RIVAL = struct.Struct("<id")


@dataclass(frozen=True, init=False)
class Logprobs:
    """The model's own values, unless the request asks for `processed_logprobs`."""

    chosen: float
    # A reply may hold millions of rivals. As objects they would take ten times the memory, and
    # unpickling and collecting them would stall the server.
    _top: bytes

    def __init__(self, chosen: float, top: Iterable[tuple[int, float]]) -> None:
        object.__setattr__(self, "chosen", chosen)
        object.__setattr__(self, "_top", b"".join(starmap(_RIVAL.pack, top)))

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        """(token, logprob), likeliest first."""
        return tuple(_RIVAL.iter_unpack(self._top))


@dataclass(frozen=True)
class Token:
    id: int
    source: str = FROM_MODEL
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class PrefillProgress:
    """Counts of the prompt's tokens, an image's included. `processed` includes `cached`."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class Delta:
    """One step's output. `text` lags `tokens` while a character or a stop string is incomplete.

    The end token is counted in `Finished.completion_tokens`, but appears in no delta.
    """

    request_id: str
    choice: int
    text: str
    tokens: tuple[Token, ...]
    # These two come only when asked for, for the first choice, in deltas before its first token.
    progress: PrefillProgress | None = None
    # One for each of the prompt's tokens but the first.
    prompt_logprobs: tuple[Logprobs, ...] | None = None


@dataclass(frozen=True)
class CacheMiss:
    """Why `tokens` of a conversation that the same cache salt sent before were computed again."""

    reason: MissReason
    tokens: int
    # The index of the first token that differs from that conversation, and the field that holds it.
    token: int
    where: str = "prompt"


@dataclass(frozen=True, kw_only=True)
class RequestStats:
    """Counts and times: of a choice, of a request, or of many requests added up."""

    prompt_tokens: int = 0
    # Those of them that were in the cache, by where they were found.
    cached_by_tier: Mapping[CacheTier, int] = field(default_factory=dict)
    completion_tokens: int = 0
    # The tokens that `decode_seconds` paid for: each choice's first comes with the prefill.
    decoded_tokens: int = 0
    # Arrival to admission, admission to the first token, and the first token to the last.
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    # Of several parts, the first that there is.
    cache_miss: CacheMiss | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_by_tier.values())

    @property
    def first_token_seconds(self) -> float:
        return self.queue_seconds + self.prefill_seconds

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def prompt_tokens_per_second(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prefill_seconds if self.prefill_seconds else 0.0

    @staticmethod
    def total(parts: Sequence["RequestStats"]) -> "RequestStats":
        return RequestStats(
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            cached_by_tier=sum((Counter(part.cached_by_tier) for part in parts), Counter()),
            completion_tokens=sum(part.completion_tokens for part in parts),
            decoded_tokens=sum(part.decoded_tokens for part in parts),
            queue_seconds=sum(part.queue_seconds for part in parts),
            prefill_seconds=sum(part.prefill_seconds for part in parts),
            decode_seconds=sum(part.decode_seconds for part in parts),
            speculation=SpeculationStats.combined(part.speculation for part in parts),
            accepted_prediction_tokens=sum(part.accepted_prediction_tokens for part in parts),
            rejected_prediction_tokens=sum(part.rejected_prediction_tokens for part in parts),
            cache_miss=next((part.cache_miss for part in parts if part.cache_miss), None),
        )

    @staticmethod
    def side_by_side(parts: Sequence["RequestStats"]) -> "RequestStats":
        """Of several prompts that ran at the same time."""
        return replace(
            RequestStats.total(parts),
            queue_seconds=min(part.queue_seconds for part in parts),
            prefill_seconds=max(part.prefill_seconds for part in parts),
            decode_seconds=max(part.decode_seconds for part in parts),
        )


@dataclass(frozen=True)
class ChoiceProgress(RequestStats):
    """A running choice so far. Its `prompt_tokens` are those in the KV cache by now."""

    request_id: str
    choice: int


@dataclass(frozen=True)
class Finished(ChoiceProgress):
    reason: FinishReason
    # The stop string that ended the text, if one did.
    stop: str | None = None


@dataclass(frozen=True)
class Failed:
    request_id: str
    error: ForedraftError


Event = Delta | Finished | Failed
