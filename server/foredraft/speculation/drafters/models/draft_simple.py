"""`draft-simple`: a small model with the same vocabulary writes the draft."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from foredraft.contracts.cost_model import BatchShape, CostModel
from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import BatchEntry, Logits, Runner
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.tokens import common_prefix
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate, SequenceView
from foredraft.speculation.drafters.models.chain import Chain, worth_extending
from foredraft.speculation.drafters.models.shortlist import Shortlists

_log = logging.getLogger("foredraft.engine")

# The most tokens of other drafters that the draft model checks in one pass.
_MOST_BORROWED = 7


@dataclass
class _Place:
    """A sequence's place in the draft model."""

    slot: int
    # How many of the slot's tokens are known to be the sequence's.
    agreed: int


class DraftModelDrafter(Drafter):
    """The draft model follows a sequence lazily, and catches up only when that will pay."""

    name = "draft-simple"

    def __init__(self, runner: Runner, cost_model: CostModel, vocabulary_size: int) -> None:
        self.kv_cache = KvCache(runner)
        self._cost_model = cost_model
        self._vocabulary_size = vocabulary_size
        self._shortlists = Shortlists(vocabulary_size)
        self._places: dict[SequenceView, _Place] = {}
        # Slots that no sequence holds, least recently used first. They keep their tokens.
        self._idle = list(range(runner.limits.slots))
        # By slot: the cache salt that may use its tokens again, if any may.
        self._salts: list[str | None] = [None] * runner.limits.slots

    def end(self, sequence: SequenceView) -> None:
        self._shortlists.forget(sequence)
        if place := self._places.pop(sequence, None):
            if not sequence.request.use_history:
                self.kv_cache.rewind(place.slot, 0)
            self._idle.append(place.slot)

    def backlog_seconds(self, request: DraftRequest) -> float | None:
        sequence = request.sequence
        if not self._follow(sequence):
            return None
        behind = len(sequence.tokens) - 1 - self._places[sequence].agreed
        return behind * self._cost_model.row_seconds(len(sequence.tokens) - behind / 2)

    def catch_up(self, sequence: SequenceView) -> bool:
        with self._recovering([sequence]):
            return self._feed_backlog(sequence)
        return False

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        chains = [Chain(request, self.name) for request in requests]
        with self._recovering([c.sequence for c in chains]), self._shortlists.applied(requests):
            while chains:
                chains = worth_extending(self._draft_once(chains), gate)

    @contextmanager
    def _recovering(self, sequences: Sequence[SequenceView]) -> Iterator[None]:
        try:
            yield
        except ModelFailedError as error:
            _log.warning("The draft model failed, and starts afresh: %s", error)
            for sequence in sequences:
                place = self._places[sequence]
                place.agreed = self.kv_cache.rewind(place.slot, 0)

    def _follow(self, sequence: SequenceView) -> bool:
        """Finds how much of the sequence its slot holds. False if there is no slot for it."""
        held = self.kv_cache.tokens
        if sequence not in self._places:
            if not self._idle:
                return False
            salt = sequence.request.cache_salt if sequence.request.cache_prompt else None
            shared = [
                common_prefix(held[slot], sequence.tokens)
                if salt is not None and self._salts[slot] == salt
                else 0
                for slot in self._idle
            ]
            # Sharing only a system prompt is no reason to overwrite a recent conversation.
            kept = [
                n if 2 * n >= len(held[s]) else 0 for n, s in zip(shared, self._idle, strict=True)
            ]
            index = kept.index(max(kept))
            slot = self._idle.pop(index)
            if not shared[index]:
                self.kv_cache.rewind(slot, 0)
            self._places[sequence], self._salts[slot] = _Place(slot, shared[index]), salt
        place = self._places[sequence]
        start = place.agreed
        place.agreed += common_prefix(held[place.slot][start:], sequence.tokens[start:])
        place.agreed = min(place.agreed, len(sequence.tokens) - 1)
        return True

    def _feed_backlog(self, sequence: SequenceView) -> bool:
        """Feeds all but the last few tokens. False while it is still behind, or has no room."""
        kv_cache, limits = self.kv_cache, self.kv_cache.limits
        place, tokens = self._places[sequence], sequence.tokens
        held = place.agreed = kv_cache.rewind(place.slot, place.agreed)
        if not self._make_room(len(tokens) - held):
            return False
        # One chunk a step, so that other requests and cancellations are not kept waiting.
        few = max(1, min(8, limits.batch_rows // limits.slots - _MOST_BORROWED))
        if len(tokens) - held > (few if kv_cache.capabilities.can_trim else 1):
            end = min(held + limits.batch_rows, len(tokens) - 1)
            entry = BatchEntry(place.slot, held, tokens[held:end])
            self._decode([entry])
            place.agreed = kv_cache.commit(entry)
        return len(tokens) - place.agreed <= few

    def _make_room(self, cells: int) -> bool:
        for slot in self._idle:
            if self.kv_cache.free_cells >= cells:
                break
            self.kv_cache.rewind(slot, 0)
        return self.kv_cache.free_cells >= cells

    def _draft_once(self, chains: list[Chain]) -> list[Chain]:
        """One pass for all the chains. Returns those that may go on."""
        entries = []
        for chain in chains:
            slot = self._places[chain.sequence].slot
            held = len(self.kv_cache.tokens[slot])
            tokens = chain.ahead[-1:] or chain.sequence.tokens[held:]
            entries.append(BatchEntry(slot, held, tokens, True, self._borrowed(chain, len(chains))))
        if not self._make_room(sum(entry.rows for entry in entries)):
            return []
        logits, going_on, first = self._decode(entries), [], 0
        for chain, entry in zip(chains, entries, strict=True):
            rows, first = logits[first : first + entry.output_rows], first + entry.output_rows
            if self._read(chain, entry, rows):
                going_on.append(chain)
        return going_on

    def _borrowed(self, chain: Chain, sharing: int) -> list[int]:
        """The draft model speculates too: where it agrees with a borrowed token, that row has
        saved it a pass."""
        if not self.kv_cache.capabilities.can_trim:
            return []
        row = self._cost_model.row_seconds(len(chain.sequence.tokens))
        token = self._cost_model.seconds(BatchShape(sharing, sharing)) / sharing
        most = min(
            _MOST_BORROWED, self.kv_cache.limits.output_rows // self.kv_cache.limits.slots - 1
        )
        return chain.borrowed(row / token, most)

    def _read(self, chain: Chain, entry: BatchEntry, rows: Logits) -> bool:
        """Adds a token for each row that follows the chain. Returns whether more may follow."""
        is_first, agreed = not chain.ahead, 0
        while extended := chain.extend(rows[agreed]):
            if agreed == len(entry.draft) or chain.ahead[-1] != entry.draft[agreed]:
                break
            agreed += 1
        self.kv_cache.commit(entry, range(agreed))
        if is_first and self.kv_cache.capabilities.undoable_rows is not None:
            # Draft tokens are fed one pass at a time, so only a saved state can take them back.
            self.kv_cache.checkpoint(entry.slot)
        return extended

    def _decode(self, entries: list[BatchEntry]) -> Logits:
        # The target's vocabulary may be padded past the end of this one.
        last = self._vocabulary_size - 1
        safe = [
            replace(
                e,
                tokens=[min(token, last) for token in e.tokens],
                draft=[min(token, last) for token in e.draft],
            )
            for e in entries
        ]
        started = time.perf_counter()
        logits = self.kv_cache.runner.decode(safe)
        self._cost_model.observe(BatchShape.of(entries), time.perf_counter() - started)
        return logits
