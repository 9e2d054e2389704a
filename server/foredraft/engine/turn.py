"""One sequence's part in one step."""

from dataclasses import dataclass, field

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.runner import Span
from foredraft.engine.sequence import Sequence
from foredraft.speculation.draft import Draft


@dataclass
class Turn:
    sequence: Sequence
    # One for each lane, with the same guesses.
    spans: list[Span]
    # False for the turn that ends the prompt and draws the first token.
    decoding: bool
    sent: Draft = field(default_factory=Draft)
    # The guesses that held, and all the tokens that were drawn.
    path: list[int] = field(default_factory=list)
    committed: list[int] = field(default_factory=list)
    error: ForedraftError | None = None

    def send(self, draft: Draft, padding: int) -> None:
        if not draft and not padding:
            return
        self.sent = draft
        parents = None if draft.is_chain else draft.parents
        self.spans = [
            Span(span.slot, span.start, span.tokens, True, draft.tokens, parents, padding)
            for span in self.spans
        ]

    @property
    def rejected_rows(self) -> int:
        return sum(span.rows - len(span.tokens) - len(self.path) for span in self.spans)

    @property
    def replayed_rows(self) -> int:
        """Tokens that are computed a second time, after a state was restored."""
        return sum(len(span.tokens) - 1 for span in self.spans)
