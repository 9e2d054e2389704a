"""Shares a pass's rows among the running sequences, and cuts their prompts into chunks."""

from foredraft.contracts.cost_model import CostModel
from foredraft.contracts.images import ImageEncoder
from foredraft.engine.batch import PrefillChunk, ScheduledSequence
from foredraft.engine.entries import EntryBuilder
from foredraft.engine.sequence import Sequence
from foredraft.kv_cache.cache import KvCache

# How long a prompt's chunk should take: while others wait for their next token, and while only a
# newcomer could be waiting.
_SHARED_CHUNK_SECONDS, _LONE_CHUNK_SECONDS = 0.3, 1.0
_LEAST_SHARED_CHUNK = 64
# The most of its time that a lone chunk, if it is cut short, may spend on the fixed part.
_LONE_FIXED_SHARE = 0.1
# The longest that any chunk should take, since cancelling waits for it.
_STEP_SECONDS, _LEAST_CHUNK = 30.0, 16

# A pass before any drafts: its two kinds of entry, its rows, and those with output.
_Filled = tuple[list[ScheduledSequence], list[PrefillChunk], int, int]


class BatchBuilder:
    def __init__(
        self,
        kv_cache: KvCache,
        running: list[Sequence],
        cost_model: CostModel,
        image_encoder: ImageEncoder | None,
    ) -> None:
        self._limits = kv_cache.limits
        self._runner = kv_cache.runner
        self._running = running
        self._cost_model = cost_model
        self._entries = EntryBuilder(kv_cache, image_encoder)
        self.step_seconds = _STEP_SECONDS

    def fill(self) -> _Filled:
        """A device waits for this between two steps, so the usual case goes the shortest way."""
        sampling, rows = [], 0
        for sequence in self._running:
            if not sequence.generated or sequence.pending > 1:
                return self._fill_with_prompts()
            entries = self._entries.last_tokens(sequence)
            sampling.append(ScheduledSequence(sequence, entries, True))
            rows += len(entries)
        return sampling, [], rows, rows

    def _fill_with_prompts(self) -> _Filled:
        """Sequences that are decoding go first, and then the prompt with the least left.

        Further prompts join only if they fit whole, since each row delays that one's first token.
        An upload of experts would delay it most, so none joins that would bring one about.
        """
        sampling: list[ScheduledSequence] = []
        chunks: list[PrefillChunk] = []
        spare_rows = self._limits.batch_rows
        # Each sequence that is still to come must find a row for each of its branches.
        reserved = sum(s.rows_per_token for s in self._running if not s.prefill_tokens)
        spare_outputs = self._limits.output_rows - sum(s.rows_per_token for s in self._running)
        ranked = sorted(self._running, key=lambda sequence: sequence.prefill_rank)
        first = next((sequence for sequence in ranked if sequence.prefill_tokens), ranked[0])
        prefill_rows = chunk_rows = self._chunk_rows(first, reserved)
        prompt_rows, uploads = 0, self._cost_model.uploads
        for sequence in ranked:
            own = 0 if sequence.prefill_tokens else sequence.rows_per_token
            reserved -= own
            rows = min(spare_rows - reserved, prefill_rows + own)
            wanted = sequence.pending * sequence.rows_per_token
            brings_upload = uploads(prompt_rows + wanted) > uploads(prompt_rows)
            if prompt_rows and (wanted > rows or brings_upload):
                # A pass on the CPU is over far sooner than a chunk would have been.
                is_brief = uploads(chunk_rows) > uploads(prompt_rows)
                sequence.forgone_rows += prompt_rows if is_brief else chunk_rows
                continue
            if sequence.scoring_prompt:
                entries = self._entries.scoring(sequence, min(rows, spare_outputs + 1))
                spare_outputs -= sum(entry.rows - 1 for entry in entries)
                chunks += [PrefillChunk(sequence, entry) for entry in entries]
            elif entries := self._entries.last(sequence, rows):
                sampling.append(ScheduledSequence(sequence, entries, sequence.generated > 0))
            elif (whole := self._entries.indivisible_rows(sequence)) <= spare_rows - reserved:
                entries = self._entries.chunks(sequence, max(rows, whole))
                chunks += [PrefillChunk(sequence, entry) for entry in entries]
            taken = sum(len(entry.tokens) for entry in entries)
            prompt_rows += 0 if own else taken
            spare_rows -= taken
            prefill_rows = max(0, prefill_rows - max(0, taken - own))
        outputs = sum(len(scheduled.entries) for scheduled in sampling)
        outputs += sum(chunk.entry.output_rows for chunk in chunks)
        return sampling, chunks, self._limits.batch_rows - spare_rows, outputs

    def _chunk_rows(self, sequence: Sequence, decoding_rows: int) -> int:
        cost, context = self._cost_model, sequence.num_computed_tokens
        ubatch = self._limits.ubatch_rows or self._limits.batch_rows
        if decoding_rows:
            # A chunk's rows should take as long as its fixed part, such as an upload of experts.
            # Fewer would slow the prompt a lot, and shorten the others' wait a little.
            seconds = max(_SHARED_CHUNK_SECONDS, 2 * cost.prefill_fixed_seconds)
            # The fitter made the micro-batch as wide as the uploads call for.
            least = ubatch // 2 if cost.uploads(ubatch // 2) else _LEAST_SHARED_CHUNK
            rows = max(least, cost.rows_within(seconds, context))
        elif self._runner.short_of_cores:
            # Only between chunks can it take up cores that have come free.
            seconds = max(_LONE_CHUNK_SECONDS, cost.prefill_fixed_seconds / _LONE_FIXED_SHARE)
            rows = max(_LEAST_SHARED_CHUNK, cost.rows_within(seconds, context))
        else:
            # Whole micro-batches cost nothing extra, and are rounded the same way in every run.
            rows = max(ubatch, cost.rows_within(_LONE_CHUNK_SECONDS, context))
        most = max(_LEAST_CHUNK, cost.rows_within(self.step_seconds, context))
        rows = min(min(rows, most) + decoding_rows, self._limits.batch_rows)
        if ubatch < rows < self._limits.batch_rows:
            rows -= rows % ubatch
        return rows - decoding_rows
