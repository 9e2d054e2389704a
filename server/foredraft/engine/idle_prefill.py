"""Speculation on the next prompt: computes a conversation as its next turn will render it.

It runs only between requests, a short chunk at a time. Between two chunks its slot is one more
idle conversation of the prefix cache, so the scheduler knows nothing of it.
"""

import logging
from array import array
from collections import Counter
from dataclasses import dataclass

from foredraft.contracts.cost_model import CostModel
from foredraft.contracts.model import PrefillOutcome
from foredraft.engine.entries import EntryBuilder
from foredraft.engine.sequence import Sequence, Status
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.checkpoints import plan_checkpoints
from foredraft.kv_cache.history import PastSequence
from foredraft.kv_cache.prefix_cache import PrefixCache
from foredraft.kv_cache.slot_pool import CachedSequence
from foredraft.kv_cache.tokens import before_image, common_prefix
from foredraft.speculation.drafters.models.trained_head import TrainedHead

_log = logging.getLogger("foredraft.engine")

# A request that arrives waits for the chunk that is running. A slow model's take two tokens' time.
_CHUNK_SECONDS = 0.2
# The next turn computes so few tokens in the same pass as its own.
_LEAST_TOKENS = 32
# A prediction that this many later ones have overtaken counts as wasted.
_MOST_PREDICTIONS = 16
# After each miss in a row, twice as many of a client's replies are passed over, up to this many.
_MOST_SKIPPED, _MOST_CLIENTS = 31, 256


@dataclass(eq=False)
class _Prediction:
    sequence: Sequence
    # The cache salt, and the client among those that share it.
    client: tuple[str, str]
    # The conversation whose reply it follows.
    origin: PastSequence | None
    slot: CachedSequence | None = None
    # How much of it was cached already.
    start: int = 0
    is_done: bool = False
    # The request that continues the conversation, until that has been admitted.
    next_turn: Sequence | None = None

    @property
    def computed(self) -> int:
        return self.sequence.num_computed_tokens - self.start


@dataclass
class _Backoff:
    period: int = 0
    skips_left: int = 0


class IdlePrefill:
    def __init__(
        self,
        kv_cache: KvCache,
        prefix_cache: PrefixCache,
        entries: EntryBuilder,
        cost_model: CostModel,
    ) -> None:
        self._kv_cache = kv_cache
        self._prefix_cache = prefix_cache
        self._entries = entries
        self._cost_model = cost_model
        # The oldest first.
        self._predictions: list[_Prediction] = []
        self._backoffs: dict[tuple[str, str], _Backoff] = {}
        self._tokens = Counter[PrefillOutcome]()

    @property
    def tokens(self) -> dict[PrefillOutcome, int]:
        """Totals since the load. A prediction counts once its next turn has come."""
        self._settle()
        return dict(self._tokens)

    def add(self, sequence: Sequence, client: str) -> None:
        self._settle()
        history, salt, tokens = self._prefix_cache.history, sequence.salt, sequence.cache_tokens
        for each in self._predictions.copy():
            # Its reply has been written anew, or its conversation has been forgotten.
            if each.origin and not each.next_turn and each.origin not in history:
                self._count(each, used=0, matched=0)
        if len(tokens) - self._prefix_cache.known(tokens, salt) <= _LEAST_TOKENS:
            return
        if (backoff := self._backoffs.get((salt.value, client))) and backoff.skips_left:
            backoff.skips_left -= 1
            return
        origin = history.closest(salt.value, tokens)
        self._predictions.append(_Prediction(sequence, (salt.value, client), origin))
        if len(self._predictions) > _MOST_PREDICTIONS:
            self._count(self._predictions[0], used=0, matched=0)

    def observe(self, sequence: Sequence) -> None:
        """A request is a prediction's next turn if it has that reply's end anywhere, or if it is
        most like that conversation and has no fewer messages."""
        own = [p for p in self._predictions if p.sequence.salt == sequence.salt and not p.next_turn]
        if not own:
            return
        tokens, messages = sequence.cache_tokens, len(sequence.prompt.boundaries)
        data = array("q", tokens).tobytes()
        closest = self._prefix_cache.history.closest(sequence.salt.value, tokens)
        for prediction in own:
            predicted = prediction.sequence
            end = array("q", predicted.cache_tokens[-_LEAST_TOKENS:-1]).tobytes()
            is_like = closest is not None and closest is prediction.origin
            if end in data or (is_like and messages >= len(predicted.prompt.boundaries)):
                prediction.next_turn = sequence

    def step(self) -> bool:
        """Computes one chunk. Returns whether there may be more."""
        self._settle()
        prediction = next((each for each in self._predictions if not each.is_done), None)
        if prediction is None:
            return False
        slot = prediction.slot
        if not (slot and self._prefix_cache.holds(slot)):
            slot = self._start(prediction)
        prediction.is_done = not (slot and self._compute_chunk(prediction.sequence, slot))
        return True

    def _start(self, prediction: _Prediction) -> CachedSequence | None:
        """Also where another request has taken its slot before it was done."""
        self._tokens["wasted"] += prediction.computed
        sequence, prompt = prediction.sequence, prediction.sequence.prompt
        tokens = sequence.cache_tokens
        slot = self._prefix_cache.acquire_speculative(tokens, sequence.salt, _LEAST_TOKENS)
        start = len(self._kv_cache.tokens[slot.slot]) if slot else 0
        prediction.slot, prediction.start, sequence.num_computed_tokens = slot, start, start
        if slot and not self._kv_cache.capabilities.can_trim:
            plan = plan_checkpoints(start, len(tokens), prompt.boundaries, None, 0)
            # However short the reply is, it may come back changed.
            places = [*plan, *prompt.boundaries[-2:]]
            sequence.checkpoint_positions = {before_image(tokens, at): False for at in places}
        return slot

    def _compute_chunk(self, sequence: Sequence, slot: CachedSequence) -> bool:
        """Returns whether to go on."""
        kv_cache, start, sequence.slot = self._kv_cache, sequence.num_computed_tokens, slot.slot
        seconds = max(_CHUNK_SECONDS, 2 * self._cost_model.prefill_seconds(1, start))
        rows = min(self._cost_model.rows_within(seconds, start) or 1, kv_cache.limits.batch_rows)
        heads = [each for each in sequence.draft_state.drafters if isinstance(each, TrainedHead)]
        is_sound = False
        try:
            for head in heads:
                head.begin(sequence)
            entries = self._entries.chunks(
                sequence, max(rows, self._entries.indivisible_rows(sequence))
            )
            if has_room := self._prefix_cache.resume(slot, entries[0].rows):
                kv_cache.runner.submit(entries).wait()
                kv_cache.notify(entries, {})
                sequence.num_computed_tokens = kv_cache.commit(entries[0])
                if sequence.num_computed_tokens in sequence.checkpoint_positions:
                    self._prefix_cache.checkpoint(slot.slot, marked=False)
            is_sound = True
            return has_room and sequence.num_uncomputed_tokens > 1
        except Exception:
            _log.exception("Idle prefill failed. The next turn will compute its own prompt.")
            return False
        finally:
            for head in heads:
                head.end(sequence)
            self._prefix_cache.pause(slot, keep=is_sound)

    def _settle(self) -> None:
        for prediction in self._predictions.copy():
            if (turn := prediction.next_turn) and turn.status is not Status.WAITING:
                matched = common_prefix(prediction.sequence.cache_tokens, turn.cache_tokens)
                self._count(prediction, min(matched, turn.cached_tokens), matched)

    def _count(self, prediction: _Prediction, used: int, matched: int) -> None:
        """`used` and `matched` are lengths of the prompt."""
        self._predictions.remove(prediction)
        if not (computed := prediction.computed):
            return
        used = min(max(used - prediction.start, 0), computed)
        self._tokens.update({"used": used, "wasted": computed - used})
        backoff = self._backoffs.pop(prediction.client, None)
        if matched - prediction.start < computed / 2:
            period = min(2 * backoff.period + 1, _MOST_SKIPPED) if backoff else 0
            self._backoffs[prediction.client] = _Backoff(period, period)
        if len(self._backoffs) > _MOST_CLIENTS:
            del self._backoffs[next(iter(self._backoffs))]
