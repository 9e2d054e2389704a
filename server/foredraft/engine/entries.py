"""Cuts what a sequence has yet to compute into batch entries."""

from dataclasses import replace

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.images import ImageChunk, ImageEncoder
from foredraft.contracts.runner import BatchEntry
from foredraft.engine.sequence import Branch, RequestFailedError, Sequence
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.tokens import image_cells


class EntryBuilder:
    def __init__(self, kv_cache: KvCache, image_encoder: ImageEncoder | None) -> None:
        self._kv_cache = kv_cache
        self._image_encoder = image_encoder

    def last_tokens(self, sequence: Sequence) -> tuple[BatchEntry, ...]:
        """For a sequence that has only those left to compute."""
        return tuple([self._text(b, len(b.tokens), outputs=True) for b in sequence.branches])

    def last(self, sequence: Sequence, rows: int) -> tuple[BatchEntry, ...]:
        """All that is left of each branch, if that can go into one pass of this many rows."""
        entries = []
        for branch in sequence.branches:
            rows -= branch.num_uncomputed_tokens
            if rows < 0 or _next_stop(branch) < len(branch.tokens):
                return ()
            entries.append(self._text(branch, len(branch.tokens), outputs=True))
        return tuple(entries)

    def chunks(self, sequence: Sequence, rows: int) -> tuple[BatchEntry, ...]:
        entries = []
        for branch in sequence.branches:
            start = branch.num_computed_tokens
            # The last token stays back until every branch's can go into the same pass.
            end = min(_next_stop(branch), len(branch.tokens) - 1, start + rows)
            if end > start:
                image = _image_at(branch)
                try:
                    entry = self._image(branch, end, *image) if image else self._text(branch, end)
                except Exception as error:
                    raise RequestFailedError(sequence.request.id, error) from error
                entries.append(entry)
                rows -= end - start
        return tuple(entries)

    def scoring(self, sequence: Sequence, rows: int) -> tuple[BatchEntry, ...]:
        """A chunk of the prompt with output for every row."""
        end = min(
            _next_stop(sequence), sequence.prompt_length - 1, sequence.num_computed_tokens + rows
        )
        if end <= sequence.num_computed_tokens:
            return ()
        return (replace(self._text(sequence, end), all_outputs=True),)

    @staticmethod
    def indivisible_rows(sequence: Sequence) -> int:
        """The rows of an image that comes next, if they must all see one another."""
        image = _image_at(sequence)
        return image[1].cells if image and not image[1].causal else 0

    def _text(self, branch: Branch, end: int, *, outputs: bool = False) -> BatchEntry:
        start = branch.num_computed_tokens
        offset = self._kv_cache.position(branch.slot, start) - start
        return BatchEntry(
            branch.slot, start, branch.tokens[start:end], outputs, position_offset=offset
        )

    def _image(self, branch: Branch, end: int, first: int, chunk: ImageChunk) -> BatchEntry:
        assert self._image_encoder is not None
        part = slice(branch.num_computed_tokens - first, end - first)
        whole = self._image_encoder.encode(chunk, self._kv_cache.position(branch.slot, first))
        if not np.isfinite(whole.rows[part]).all():
            # Attention reads masked cells too, so a NaN in the KV pool would reach every request.
            raise ModelFailedError(f"The projector's output for {chunk.image.param} is not finite.")
        positions = None if whole.positions is None else whole.positions[:, part]
        return replace(
            self._text(branch, end),
            tokens=image_cells(chunk.digest, chunk.cells, chunk.positions)[part],
            embeddings=replace(whole, rows=whole.rows[part], positions=positions),
        )


def _image_at(branch: Branch) -> tuple[int, ImageChunk] | None:
    """The image that the branch's next token belongs to, and where it starts."""
    at, images = branch.num_computed_tokens, branch.prompt.images
    return next(((n, chunk) for n, chunk in images.items() if n <= at < n + chunk.cells), None)


def _next_stop(branch: Branch) -> int:
    """How far the branch may go in one pass."""
    start, stops = branch.num_computed_tokens, [len(branch.tokens), *branch.checkpoint_positions]
    if start < branch.prompt_length:
        for first, chunk in branch.prompt.images.items():
            stops += (first, first + chunk.cells)
    return min(stop for stop in stops if stop > start)
