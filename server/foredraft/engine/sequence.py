"""One choice of one request, from the queue to its last token."""

import logging
import math
import time
from dataclasses import dataclass, field
from enum import Enum, auto

from foredraft.contracts.errors import ForedraftError, ModelFailedError
from foredraft.contracts.events import (
    CacheMiss,
    CacheTier,
    FinishReason,
    Logprobs,
    RequestStats,
    Token,
)
from foredraft.contracts.images import ImageChunk
from foredraft.contracts.requests import GenerationRequest
from foredraft.engine.detokenizer import Detokenizer
from foredraft.kv_cache.slot_pool import CacheSalt
from foredraft.kv_cache.tokens import image_cells
from foredraft.sampling.sampler import Sampler
from foredraft.speculation.drafter import DraftState

_log = logging.getLogger("foredraft.model")


def request_error(error: Exception) -> ForedraftError:
    """What to tell the one request whose own work raised this. The others go on."""
    if isinstance(error, ForedraftError):
        return error
    _log.error("A request failed", exc_info=error)
    return ModelFailedError(f"The request failed with {type(error).__name__}: {error}")


class RequestFailedError(Exception):
    """Ends one request from inside the schedule, which the next step then makes without it."""

    def __init__(self, request_id: str, cause: Exception) -> None:
        self.request_id = request_id
        self.error = request_error(cause)


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    # It has run, and waits for room in the KV pool again.
    PREEMPTED = auto()
    FINISHED = auto()


@dataclass(frozen=True)
class Prompt:
    """As the model reads it: with each image's cells in its place."""

    tokens: tuple[int, ...]
    boundaries: tuple[int, ...] = ()
    last_user_end: int | None = None
    field_starts: tuple[tuple[int, str], ...] = ()
    # By the index of their first cell.
    images: dict[int, ImageChunk] = field(default_factory=dict)

    def field_at(self, token: int) -> str:
        return next((name for start, name in self.field_starts[::-1] if start <= token), "prompt")

    def with_image_cells(self, tokens: list[int]) -> list[int]:
        """Tokens that start with the prompt's, as the cache knows them."""
        if self.images:
            tokens = tokens.copy()
        for start, chunk in self.images.items():
            tokens[start : start + chunk.cells] = image_cells(
                chunk.digest, chunk.cells, chunk.positions
            )
        return tokens


class Branch:
    """A prompt and the output after it, in one slot."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.tokens)
        self.prompt_length = len(prompt.tokens)
        self.slot = -1
        self.num_computed_tokens = 0
        # Lengths still to come at which a cache that cannot trim saves its state, and whether each
        # is a place where prompts are known to part.
        self.checkpoint_positions: dict[int, bool] = {}

    @property
    def cache_tokens(self) -> list[int]:
        return self.prompt.with_image_cells(self.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens


class Sequence(Branch):
    def __init__(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        choice: int,
        max_tokens: int,
        sampler: Sampler,
        draft_state: DraftState,
        detokenizer: Detokenizer,
    ) -> None:
        super().__init__(prompt)
        self.request = request
        self.choice = choice
        self.sampler = sampler
        self.draft_state = draft_state
        self.detokenizer = detokenizer
        self.guidance = request.guidance and Branch(Prompt(request.guidance.negative_prompt))
        self.rows_per_token = 2 if request.guidance else 1
        self.status = Status.WAITING
        self.has_started = False
        self.finish_reason: FinishReason | None = None
        # Once set, the whole request fails at the end of the step.
        self.error: ForedraftError | None = None
        self.generated = 0
        self.cached_tokens = 0
        self.cache_tier: CacheTier = "device"
        self.cache_miss: CacheMiss | None = None
        private = not request.cache_prompt
        self.salt = CacheSalt(request.cache_salt + f"\0{request.id}" * private, private)
        # The length at which the answer should have its next checkpoint. None: it needs none.
        self.next_checkpoint: int | None = None
        self.reports_progress = request.return_progress and choice == 0
        # The count of computed tokens that was last reported.
        self.reported_progress: int | None = None
        # Those computed so far, until they are reported. None where they are not wanted.
        wanted = request.prompt_logprobs is not None and choice == 0
        self.prompt_logprobs: list[Logprobs] | None = [] if wanted else None
        self.parent = request.parent_id or request.id
        # How many of its tokens it should find computed once it has a slot. None: not looked up.
        self.expected_cached = self.prompt_length if choice else None
        # The tokens that it had to compute when it got its slot, until it samples. Then 0.
        self.prefill_tokens = 0
        # The rows that it would have had since then, but for other prompts.
        self.forgone_rows = 0
        self.submitted_at = self.queued_at = time.perf_counter()
        # Of the steps that computed its prompt. The rest of the time to its first token is waiting.
        self.prefill_seconds = 0.0
        self.first_token_at: float | None = None
        self.finished_at: float | None = None
        self._max_tokens = max_tokens

    @property
    def branches(self) -> tuple[Branch, ...]:
        return (self, self.guidance) if self.guidance else (self,)

    @property
    def remaining(self) -> int:
        return self._max_tokens - self.generated

    @property
    def pending(self) -> int:
        own = self.num_uncomputed_tokens
        return max(own, self.guidance.num_uncomputed_tokens) if self.guidance else own

    @property
    def prefill_rank(self) -> float:
        """The lowest goes first: the logarithm of the tokens left. They count half for each time
        that the prompt could have been computed while it waited, so none waits forever."""
        if not self.prefill_tokens:
            return -math.inf
        return math.log2(self.pending) - self.forgone_rows / self.prefill_tokens

    @property
    def scoring_prompt(self) -> bool:
        logprobs = self.prompt_logprobs
        return logprobs is not None and len(logprobs) < self.prompt_length - 1

    def append(self, token: Token) -> None:
        """Commits a sampled token, which may end the sequence."""
        for branch in self.branches:
            branch.tokens.append(token.id)
        self.generated += 1
        self.prefill_tokens = 0
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.detokenizer.add(token):
            self.finish("stop")
        elif not self.remaining:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.finished_at = reason, time.perf_counter()

    def stats(self) -> RequestStats:
        """So far, if it has not finished."""
        end = self.finished_at or time.perf_counter()
        first_token_at = self.first_token_at or end
        return RequestStats(
            prompt_tokens=self.prompt_length,
            cached_by_tier={self.cache_tier: self.cached_tokens},
            completion_tokens=self.generated,
            decoded_tokens=max(0, self.generated - 1),
            queue_seconds=first_token_at - self.submitted_at - self.prefill_seconds,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=end - first_token_at,
            speculation=self.draft_state.stats(),
            cache_miss=self.cache_miss,
        )
