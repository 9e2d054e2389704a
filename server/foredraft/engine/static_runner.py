"""Gives every pass one of two fixed shapes, for devices that compile a graph for each shape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foredraft.contracts.runner import Logits, Runner, RunnerLimits, Span, State


class StaticRunner:
    """A verify pass has `width` rows and as many outputs. A prompt's chunk has the inner runner's
    `batch_rows` rows and one output. Each holds one sequence, and its padding is trimmed at once.
    """

    def __init__(self, inner: Runner, width: int) -> None:
        self._inner = inner
        self._width = width
        self._chunk = inner.limits.batch_rows
        self.limits: RunnerLimits = replace(
            inner.limits,
            cells=inner.limits.cells - self._chunk,
            output_rows=width,
            spare_branches=0,
            idle_cells_are_free=False,
        )

    def decode(self, spans: Sequence[Span]) -> Logits:
        rows = [self._decode_alone(span) for span in spans]
        return np.concatenate(rows)

    def _decode_alone(self, span: Span) -> Logits:
        slot, start, tokens = span.slot, span.start, span.tokens
        end = start + span.rows
        if span.rows > self._width and span.guesses:
            self._decode_alone(Span(slot, start, tokens[:-1]))
            return self._decode_alone(
                Span(slot, start + len(tokens) - 1, tokens[-1:], True, span.guesses)
            )
        if span.rows <= self._width:
            filler = [tokens[-1]] * (self._width - span.rows)
            guesses = [*tokens[1:], *span.guesses, *filler]
            logits = self._inner.decode([Span(slot, start, tokens[:1], True, guesses)])
            logits = logits[len(tokens) - 1 :]
        else:
            logits = self._inner.decode(
                [Span(slot, start, tokens, True, padding=self._chunk - span.rows)]
            )
        self._inner.truncate(slot, end)
        return logits[: span.output_rows].copy()

    def keep_branch(self, span: Span, path: Sequence[int]) -> None:
        self._inner.keep_branch(span, path)

    def truncate(self, slot: int, length: int) -> bool:
        return self._inner.truncate(slot, length)

    def share(self, source: int, target: int, length: int) -> None:
        self._inner.share(source, target, length)

    def state_size(self, slot: int) -> int:
        return self._inner.state_size(slot)

    def save(self, slot: int, *, partial: bool) -> State:
        return self._inner.save(slot, partial=partial)

    def restore(self, slot: int, state: State, *, partial: bool) -> bool:
        return self._inner.restore(slot, state, partial=partial)
