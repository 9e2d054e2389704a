"""`draft-simple`: a small model with the same vocabulary writes the guesses."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import ROOT, Logits, Runner, Span
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.drafters.confidence import confident_guess
from foredraft.speculation.drafters.payoff import Payoff
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.saved_state import common_prefix
from foredraft.speculation.session import Prices, Session

_log = logging.getLogger("foredraft.engine")


@dataclass
class _Writer:
    """A session's place in the draft model."""

    session: Session
    slot: int
    # How many of the slot's tokens are known to be the session's.
    agreed: int
    # This step's guesses, and the node of the last one.
    ahead: list[int] = field(default_factory=list)
    node: int = ROOT


class DraftModelDrafter:
    """The draft model follows a sequence lazily, and catches up only when that will pay."""

    name = "draft-simple"

    def __init__(self, runner: Runner, curve: CostCurve, vocabulary_size: int) -> None:
        self.memory = KvMemory(runner)
        self._curve = curve
        self._vocabulary_size = vocabulary_size
        self._payoff = Payoff(self.name)
        self._writers: dict[Session, _Writer] = {}
        # Slots that no session holds, least recently used first. They keep their tokens.
        self._idle = list(range(runner.limits.slots))

    def begin(self, session: Session) -> None:
        """A slot is taken at the first proposal."""

    def end(self, session: Session) -> None:
        self._payoff.forget(session)
        if writer := self._writers.pop(session, None):
            if not session.request.use_history:
                self.memory.rewind(writer.slot, 0)
            self._idle.append(writer.slot)

    def propose(self, sessions: Sequence[Session], prices: Prices) -> None:
        writers = [
            writer
            for session in sessions
            if (writer := self._writer(session))
            and self._is_worth_it(writer, prices, len(sessions))
        ]
        try:
            writers = [writer for writer in writers if self._catch_up(writer)]
            while writers:
                writers = self._guess_once(writers, prices)
        except ModelFailedError as error:
            _log.warning("The draft model failed, and starts afresh: %s", error)
            for writer in writers:
                writer.agreed = self.memory.rewind(writer.slot, 0)

    def _writer(self, session: Session) -> _Writer | None:
        held = self.memory.tokens
        if session not in self._writers:
            if not self._idle:
                return None
            reuse = session.request.cache_prompt
            shared = [reuse and common_prefix(held[slot], session.tokens) for slot in self._idle]
            # Sharing only a system prompt is no reason to overwrite a recent conversation.
            kept = [
                n if 2 * n >= len(held[s]) else 0 for n, s in zip(shared, self._idle, strict=True)
            ]
            index = kept.index(max(kept))
            self._writers[session] = _Writer(session, self._idle.pop(index), shared[index])
        writer = self._writers[session]
        start = writer.agreed
        writer.agreed += common_prefix(held[writer.slot][start:], session.tokens[start:])
        writer.agreed = min(writer.agreed, len(session.tokens) - 1)
        writer.ahead, writer.node = [], ROOT
        return writer

    def _guess_seconds(self, session: Session, sharing: int) -> float:
        context = len(session.tokens)
        return self._curve.seconds(sharing, context * sharing, context * sharing) / sharing

    def _is_worth_it(self, writer: _Writer, prices: Prices, sharing: int) -> bool:
        session = writer.session
        behind = len(session.tokens) - 1 - writer.agreed
        catch_up = behind * self._curve.row_seconds(len(session.tokens) - behind / 2)
        seconds = self._guess_seconds(session, sharing)
        return self._payoff.should_start(session, prices, seconds, catch_up)

    def _catch_up(self, writer: _Writer) -> bool:
        """Feeds all but the last few tokens. False while it is still behind, or has no room."""
        memory, tokens = self.memory, writer.session.tokens
        held = writer.agreed = memory.rewind(writer.slot, writer.agreed)
        if not self._make_room(len(tokens) - held):
            return False
        # One chunk a step, so that other requests and cancellations are not kept waiting.
        few = max(1, min(8, memory.limits.batch_rows // memory.limits.slots))
        if len(tokens) - held > (few if memory.limits.rollback == "truncate" else 1):
            span = Span(
                writer.slot,
                held,
                tokens[held : min(held + memory.limits.batch_rows, len(tokens) - 1)],
            )
            self._decode([span])
            memory.commit(span)
            writer.agreed = len(memory.tokens[writer.slot])
        return len(tokens) - writer.agreed <= few

    def _make_room(self, cells: int) -> bool:
        for slot in self._idle:
            if self.memory.free_cells >= cells:
                break
            self.memory.rewind(slot, 0)
        return self.memory.free_cells >= cells

    def _guess_once(self, writers: list[_Writer], prices: Prices) -> list[_Writer]:
        """One pass for all the writers. Returns those that should guess again."""
        spans = []
        for writer in writers:
            held = len(self.memory.tokens[writer.slot])
            tokens = writer.ahead[-1:] or writer.session.tokens[held:]
            spans.append(Span(writer.slot, held, tokens, outputs=True))
        if not self._make_room(sum(span.rows for span in spans)):
            return []
        logits, going_on = self._decode(spans), []
        for writer, span, row in zip(writers, spans, logits, strict=True):
            self.memory.commit(span)
            if not writer.ahead and self.memory.limits.recurrent:
                # Guesses are fed one pass at a time, so only a saved state can take them back.
                self.memory.checkpoint(writer.slot)
            seconds = self._guess_seconds(writer.session, len(writers))
            if self._add_guess(writer, row) and self._payoff.should_go_on(
                writer.session, writer.node, prices, seconds
            ):
                going_on.append(writer)
        return going_on

    def _decode(self, spans: list[Span]) -> Logits:
        # The target's vocabulary may be padded past the end of this one.
        last = self._vocabulary_size - 1
        safe = [Span(s.slot, s.start, [min(t, last) for t in s.tokens], s.outputs) for s in spans]
        started = time.perf_counter()
        logits = self.memory.decode(safe)
        self._curve.observe(
            sum(span.rows for span in spans),
            sum(span.start for span in spans),
            sum(span.start * span.rows for span in spans),
            time.perf_counter() - started,
        )
        return logits

    def _add_guess(self, writer: _Writer, row: Logits) -> bool:
        session = writer.session
        token, confidence = session.sampler.guess(row, writer.ahead)
        if confidence < session.config.draft_p_min:
            return False
        writer.node = confident_guess(session, writer.node, token, self.name, confidence)
        self._payoff.track(session, writer.node)
        writer.ahead.append(token)
        return len(writer.ahead) < session.limit
