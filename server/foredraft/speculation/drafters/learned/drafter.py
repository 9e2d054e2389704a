"""`learned`: drafts new text from what the target's earlier rows have taught it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from foredraft.contracts.runner import ROOT, Logits, spread
from foredraft.llama.heads.output_rows import read_probes
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate, SequenceView, VerifiedRows
from foredraft.speculation.drafters.learned.basis import probe_tokens
from foredraft.speculation.drafters.learned.candidates import (
    CandidateGenerator,
    LastRow,
    Occurrences,
    context_of,
)
from foredraft.speculation.drafters.learned.examples import NO_PARENT
from foredraft.speculation.drafters.learned.learner import REPEAT, Learner
from foredraft.speculation.drafters.learned.misses import Miss, rejected_nodes
from foredraft.speculation.drafters.learned.reranker import fitted_reranker
from foredraft.speculation.drafters.learned.rows import Labels, labels_of
from foredraft.speculation.drafters.learned.shapes import shapes_of
from foredraft.speculation.drafters.learned.store import Learners
from foredraft.speculation.parameters import POLICY

# A step has at most this many rounds, each of which adds up to this many alternatives.
_MOST_ROUNDS, _ALTERNATIVES = 4, 4
# Further down a draft lies mostly copied text, which is of little use.
_SAMPLED_DEPTH = 3
# Where a row has only its top candidates, the other logits are taken to be this far below them.
_BELOW_CANDIDATES = 2.0


@dataclass
class _SequenceState:
    learner: Learner
    # Whether it adds to the learner, and the number that its first example gets.
    trainable: bool
    since: int
    text: Occurrences
    # Of the last pass's rows that have been read, by node.
    labels: dict[int, Labels] = field(default_factory=dict)
    # Whether the last pass was sampled, and then its last row's probes and example.
    was_sampled: bool = False
    probed: Logits | None = None
    example: int = NO_PARENT


class TreeBuilder:
    """Adds candidates to one step's draft, where the most is still to be won."""

    def __init__(self, request: DraftRequest, generator: CandidateGenerator, kind: str) -> None:
        self.request, self._generator, self._kind = request, generator, kind
        self._unopened = [ROOT]

    def next_node(self) -> int | None:
        return max(self._unopened, key=self.request.potential, default=None)

    def extend(self, parent: int) -> None:
        request, draft = self.request, self.request.draft
        self._unopened.remove(parent)
        reached, ahead = draft.reached(parent), [draft.tokens[n] for n in draft.path_to(parent)]
        below = draft.children.get(parent, {}).items()
        others = {token: min(1.0, draft.acceptance[n] / (reached or 1)) for token, n in below}
        context = context_of(request.sequence.tokens, ahead)
        tokens, columns = self._generator.features(context, ahead, others)
        confidences = fitted_reranker().probabilities(columns)
        width = _ALTERNATIVES if request.measured and request.branching else 1
        least = max(request.least_probability / (reached or 1), request.config.draft_p_min)
        best = [
            n for n in confidences.argsort()[: -width - 1 : -1].tolist() if confidences[n] > least
        ]
        flags = (f"{self._kind}, later={bool(ahead)}",)
        # It knows more of the other drafters' tokens than they did.
        for place in dict.fromkeys([*best, *range(len(others) * request.measured)]):
            confidence = float(confidences[place])
            features = TokenFeatures(LearnedDrafter.name, None, 1.0, confidence, flags, True)
            node = request.add(parent, tokens[place], features)
            if place in best and len(ahead) + 1 < request.limit:
                self._unopened.append(node)


class LearnedDrafter(Drafter):
    name = "learned"
    runs_last = True

    def __init__(self, learners: Learners, pieces: Sequence[bytes] = ()) -> None:
        self.learners = learners
        self.warnings = learners.warnings
        self._pieces, self._shapes = pieces, shapes_of(())
        self._probes = probe_tokens(learners.vocabulary_size)
        self._states: dict[SequenceView, _SequenceState] = {}
        self._waiting: set[SequenceView] = set()
        # The seconds that it may still spend on collecting samples.
        self._credit, self._is_sampling = POLICY.sample_spell, True
        self._share = POLICY.sample_share

    def begin(self, sequence: SequenceView) -> None:
        config = sequence.draft_state.config
        # Most of its tokens are unlikely, and only worth sending once they have been priced.
        if config.schedule == "measured" or self.name in config.spec_types:
            # Not at load, which may never draft, nor in a round, which the gate would time.
            if len(self._shapes) < len(self._pieces):
                self._shapes = shapes_of(self._pieces)
            self._attach(sequence)

    def _attach(self, sequence: SequenceView) -> None:
        """Until its key's file has been read, a sequence makes do with the head start."""
        request = sequence.request
        reads_own = request.use_history or request.use_learned
        own = self.learners.of(request.cache_salt) if reads_own else None
        if not own and (reads_own or self.learners.is_opening):
            self._waiting.add(sequence)
        else:
            self._waiting.discard(sequence)
        if learner := own or (sequence not in self._states and self.learners.head_start):
            # What is learned from it reaches the disk, as a cached prompt does.
            trainable = bool(own) and request.use_history and request.cache_prompt
            since, text = learner.examples.total, Occurrences(sequence.tokens)
            self._states[sequence] = _SequenceState(learner, trainable, since, text)

    def end(self, sequence: SequenceView) -> None:
        self._waiting.discard(sequence)
        self._states.pop(sequence, None)

    def set_paying(self, paying: bool) -> None:
        self._share = POLICY.sample_share if paying else POLICY.exploration_share

    def backlog_seconds(self, request: DraftRequest) -> float | None:
        return 0.0 if request.last_rows and request.sequence in self._states else None

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        ends = [(builder, ROOT) for builder in map(self._builder, requests) if builder]
        for number in range(1, _MOST_ROUNDS + 1):
            for builder, node in ends:
                builder.extend(node)
            ends = [(b, following) for b, _ in ends if (following := b.next_node()) is not None]
            if not ends or number == _MOST_ROUNDS:
                return
            verdicts = gate.worth_extending([(builder.request, node) for builder, node in ends])
            ends = list(compress(ends, verdicts))

    def _builder(self, request: DraftRequest) -> TreeBuilder | None:
        state, sampler = self._states[request.sequence], request.sequence.sampler
        if not (request.last_rows and (row := self._last_row(state, request.last_rows))):
            return None
        generator = CandidateGenerator(
            state.learner, row, state.text, sampler, state.since, self._shapes
        )
        return TreeBuilder(request, generator, "head" if state.learner.head else "table")

    def _last_row(self, state: _SequenceState, rows: VerifiedRows) -> LastRow | None:
        node = rows.last
        if not (found := self._labels(state, rows, node)):
            return None
        row = rows.values[1 + node]
        if rows.candidates is not None:
            rest = row.min() - _BELOW_CANDIDATES
            row = spread(row, rows.candidates[1 + node], self.learners.vocabulary_size).clip(rest)
        misses = [
            Miss(rows.draft.tokens[other], depth, labels[0].tolist(), labels[1].tolist())
            for other, depth in rejected_nodes(rows.draft, node)
            if (labels := self._labels(state, rows, other))
        ]
        probed = self._probed(rows, node) if state.learner.head else None
        return LastRow(row - row[found[0][0]], found[0].tolist(), probed, misses)

    def observe(self, sequence: SequenceView, rows: VerifiedRows) -> None:
        if sequence in self._waiting:
            self._attach(sequence)
        if (state := self._states.get(sequence)) is None:
            return
        state.labels = {}
        self._credit = min(self._credit + self._share * rows.seconds, POLICY.sample_spell)
        # An example needs the row before it too, so rows are sampled in spells.
        self._is_sampling = self._credit > (0 if self._is_sampling else POLICY.sample_spell / 2)
        if not (state.trainable and self._is_sampling):
            state.was_sampled, state.example = False, NO_PARENT
            return
        started = time.perf_counter()
        if state.was_sampled:
            self._collect_samples(state, sequence, rows)
        state.was_sampled, state.probed = True, self._probed(rows, rows.last)
        self._credit -= time.perf_counter() - started

    def _collect_samples(
        self, state: _SequenceState, sequence: SequenceView, rows: VerifiedRows
    ) -> None:
        """From accepted and rejected rows alike."""
        draft, last = rows.draft, rows.last
        before = sequence.tokens[-len(rows.committed) - REPEAT : -len(rows.committed)]
        numbers: dict[int, int] = {}
        for node in range(ROOT, len(draft)):
            path = draft.path_to(node)
            if len(path) > _SAMPLED_DEPTH and node != last:
                continue
            tokens = [*before, *(draft.tokens[step] for step in path)]
            if not (
                state.learner.meets_anew(tokens) and (found := self._labels(state, rows, node))
            ):
                continue
            if node == ROOT:
                probed, parent = state.probed, state.example
            else:
                above = draft.parents[node]
                probed, parent = self._probed(rows, above), numbers.get(above, NO_PARENT)
            numbers[node] = state.learner.add(context_of(tokens), *found, probed, parent)
        state.example = numbers.get(last, NO_PARENT)

    def _labels(self, state: _SequenceState, rows: VerifiedRows, node: int) -> Labels | None:
        if node in state.labels:
            return state.labels[node]
        if rows.candidates is None:
            found = labels_of(rows.values[1 + node][: self.learners.vocabulary_size])
        elif found := labels_of(rows.values[1 + node]):
            found = rows.candidates[1 + node][found[0]].astype(np.intp), found[1]
        return found and state.labels.setdefault(node, found)

    def _probed(self, rows: VerifiedRows, node: int) -> Logits | None:
        is_whole = rows.candidates is None
        return read_probes(rows.values[1 + node], self._probes) if is_whole else None

    def work_while_idle(self) -> bool:
        return self.learners.work_while_idle()

    def close(self) -> None:
        self.learners.close()
