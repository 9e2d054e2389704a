"""Picks the draft tokens to verify, for all running requests at once.

It maximises the sum of the logarithms of their token rates. One request's draft slows the others'
steps, and under a logarithm a request that already gains much has to gain more to justify that.
"""

import math
from collections.abc import Iterator, Sequence

from foredraft.contracts.cost_model import BatchShape, CostModel, RunningMean, split_by_length
from foredraft.contracts.runner import ROOT, BatchEntry, RunnerLimits
from foredraft.kv_cache.cache import Capabilities
from foredraft.speculation.drafter import DraftRequest
from foredraft.speculation.parameters import POLICY


class Planner:
    def __init__(self, cost_model: CostModel, limits: RunnerLimits) -> None:
        self.cost_model = cost_model
        self.limits = limits
        self.capabilities = Capabilities.of(limits)
        self._last_rows = 0
        # The share of recent passes that held no draft.
        self._plain_share = RunningMean()

    def note_pass(self, rows: int, *, plain: bool) -> None:
        self._last_rows = rows
        self._plain_share.observe(plain)

    def reshapes(self, rows: int, plain_rows: int) -> float:
        """Changing the width costs now, and again if the next pass goes back to plain. A device
        that replays graphs must then also capture the plain one again."""
        going_back = self._plain_share.mean(1.0) * (1 + self.limits.captures_graphs)
        return (rows != self._last_rows) + going_back * (rows != plain_rows)


class Plan:
    """One step's batch. It starts as plain decoding, and `choose` adds the drafts."""

    def __init__(
        self,
        planner: Planner,
        requests: Sequence[DraftRequest],
        entries: Sequence[BatchEntry],
        prefill_steps: float,
    ) -> None:
        """`entries` are those of the pass without drafts. Prompts are among them, and will be for
        `prefill_steps`."""
        self._planner, self._requests = planner, requests
        self._cost_model, self._can = planner.cost_model, planner.capabilities
        self._plain = BatchShape.of(entries)
        self._prompt_lengths = [entry.rows for entry in entries]
        for request in requests if self._can.splits_uneven_batches else ():
            # After a preemption, guidance's two sequences may have different numbers left.
            pending = request.sequence.pending
            for _ in range(
                min(request.sequence.rows_per_token, self._prompt_lengths.count(pending))
            ):
                self._prompt_lengths.remove(pending)
        # By request: the nodes to verify, and the rows of padding after them.
        self.nodes: list[list[int]] = [[] for _ in requests]
        self.padding = [0] * len(requests)
        self._tokens = [1.0] * len(requests)
        self._branches = 0
        whole = self._seconds(self.padding)
        decoding = _shape_of(requests)
        own = self._cost_model.seconds(decoding) if decoding.rows < self._plain.rows else whole
        self.plain_seconds = own + self._cost_model.step.mean()
        # A token saves time at its answer's end, so the prompts' part of a step counts only for
        # the answers that should end before they do.
        lasting = sum([min(1.0, prefill_steps * r.pace / r.horizon) for r in requests])
        self._step_seconds = self.plain_seconds + (whole - own) * lasting / len(requests)
        self._around = self._step_seconds - whole
        # The step without draft rows, but with the drafting so far.
        self._undrafted_seconds = self._step_seconds
        # The first rows are the cheapest, and most drafts of new text have no more.
        wider, narrow = (self._seconds([n] * len(requests), planning=True) for n in (2, 0))
        self._row_seconds = max(0.0, wider - narrow) / (2 * len(requests))

    def update_prices(self, spent: float) -> None:
        """Sets what a token is worth to each request, at the pace of the drafts so far."""
        self._undrafted_seconds = seconds = self._step_seconds + spent
        count = len(self._requests)
        tokens, floors = [], []
        for request in self._requests:
            likely = [each for each in request.draft.acceptance if each > request.break_even]
            if is_full := len(likely) >= request.limit > 0:
                likely = sorted(likely)[-request.limit :]
            seconds += len(likely) * self._row_seconds
            tokens.append(1 + sum(likely))
            # In a full draft, a token has to displace another.
            floors.append(likely[0] if is_full else 0.0)
        for request, own, floor in zip(self._requests, tokens, floors, strict=True):
            request.token_seconds = seconds / (count * own)
            row = own * ((1 + self._row_seconds / seconds) ** count - 1)
            request.break_even = request.measured * max(row, floor)

    def gain(self, request: DraftRequest, before: Sequence[float]) -> float:
        """The drafting time that its draft is worth, over the nodes that the probabilities `before`
        would have picked. So it is also a gain to learn that a token is not worth its row."""
        after, count = request.draft.acceptance, len(self._requests)

        def rate(probabilities: Sequence[float], nodes: Sequence[int]) -> tuple[float, int]:
            """At the best number of the nodes, and that number."""
            tokens, best = 1.0, 1.0
            for rows, node in enumerate(nodes, 1):
                tokens += probabilities[node]
                if (value := tokens / slowdown(rows)) <= best:
                    return best, rows - 1
                best = value
            return best, len(nodes)

        def slowdown(rows: int) -> float:
            return math.pow(1 + rows * self._row_seconds / self._undrafted_seconds, count)

        new, rows = rate(after, _by_probability(after)[: request.limit])
        picked = _by_probability(before)[: request.limit]
        del picked[rate(before, picked)[1] :]
        old = (1 + sum([after[node] for node in picked])) / slowdown(len(picked))
        seconds = self._undrafted_seconds + rows * self._row_seconds
        return seconds * (math.pow(new / old, 1 / count) - 1)

    def choose(self, spare_rows: int, spent: float) -> None:
        """Drafting has taken `spent` seconds of this step already."""
        if any(request.draft for request in self._requests):
            self._around += spent
            self._add_drafts(spare_rows)
        rows = self._plain.rows
        for request, nodes, padding in zip(self._requests, self.nodes, self.padding, strict=True):
            rows += (len(nodes) + padding) * request.sequence.rows_per_token
        self._planner.note_pass(rows, plain=rows == self._plain.rows)

    def _add_drafts(self, spare_rows: int) -> None:
        for index, request in enumerate(self._requests):
            if not request.measured:
                spare_rows -= self._follow_schedule(index, request, spare_rows)
        counts = [len(nodes) for nodes in self.nodes]
        best = self._objective(counts, counts) + len(counts) * POLICY.margin
        for own, padded in self._candidates(spare_rows):
            if (value := self._objective(own, padded)) > best:
                best, counts = value, own
                self.padding = [rows - count for rows, count in zip(padded, own, strict=True)]
        for index, (request, count) in enumerate(zip(self._requests, counts, strict=True)):
            if count < request.config.draft_min:
                self.padding[index] += count * self._can.splits_uneven_batches
                count = 0
            del self.nodes[index][count:]

    def _follow_schedule(self, index: int, request: DraftRequest, spare_rows: int) -> int:
        """`fixed` and `heuristic` send all that their limit allows. Returns the rows taken."""
        draft, each = request.draft, request.sequence.rows_per_token
        limit = min(request.limit, spare_rows // each)
        nodes, branches = draft.likeliest_chain(limit), 0
        if not draft.is_chain and len(set(draft.sources)) == 1:
            tree = _by_probability(draft.acceptance)[:limit]
            forks = (len(tree) - len({draft.parents[node] for node in tree})) * each
            if self._branches + forks <= self._planner.limits.spare_branches:
                nodes, branches = tree, forks
        if len(nodes) < request.config.draft_min:
            return 0
        self.nodes[index] = nodes
        self._branches += branches
        self._tokens[index] += sum(draft.acceptance[node] for node in nodes)
        return len(nodes) * each

    def _candidates(self, spare_rows: int) -> Iterator[tuple[list[int], list[int]]]:
        """Adds nodes, and yields how many each request has by then, without padding and with it.

        A node is never likelier than its parent, so each request's nodes are always a whole tree.
        """
        requests, order = self._requests, self._order()
        # By request: the nodes taken so far, and whether each has a child yet.
        forked = [{ROOT: False} for _ in requests]
        for place, (rank, node, index) in enumerate(order, 1):
            request, taken = requests[index], forked[index]
            parent, rows = request.draft.parents[node], request.sequence.rows_per_token
            branches = self._branches + rows * taken.get(parent, False)
            if parent not in taken or len(taken) > request.limit or rows > spare_rows:
                continue
            if branches > self._planner.limits.spare_branches:
                continue
            taken[parent], taken[node], self._branches = True, False, branches
            spare_rows -= rows
            self.nodes[index].append(node)
            self._tokens[index] += request.draft.acceptance[node]
            is_short = len(requests) == 1 and len(taken) <= request.config.draft_min
            # Of long drafts, near lengths are much alike, and pricing each would slow a GPU down.
            is_near = place > 8 * len(requests) and place % 4 and len(taken) <= request.limit
            is_near = is_near and not self._can.splits_uneven_batches
            if not (is_short or (place < len(order) and (is_near or order[place][0] == rank))):
                counts = [len(nodes) for nodes in self.nodes]
                yield counts, counts
                if padded := self._padded(counts, spare_rows):
                    yield counts, padded

    def _order(self) -> list[tuple[float, int, int]]:
        """Each node with its rank and its request, those that add most to the objective first.
        Where entries of uneven lengths split the pass, they go by their length instead."""
        order: list[tuple[float, int, int]] = []
        for index, request in enumerate(self._requests):
            if not request.measured:
                continue
            if self._can.splits_uneven_batches:
                chain = enumerate(request.draft.likeliest_chain(request.limit))
                order += [(request.sequence.pending + depth, node, index) for depth, node in chain]
                continue
            tokens = 1.0
            for node in _by_probability(request.draft.acceptance):
                order.append((-request.draft.acceptance[node] / tokens, node, index))
                tokens += request.draft.acceptance[node]
        return sorted(order)

    def _padded(self, counts: list[int], spare_rows: int) -> list[int] | None:
        """The rows that give every entry one length, where that keeps the pass in one piece."""
        if not self._can.splits_uneven_batches:
            return None
        pairs = list(zip([request.sequence for request in self._requests], counts, strict=True))
        length = max(sequence.pending + count for sequence, count in pairs)
        rows = sum((length - s.pending - count) * s.rows_per_token for s, count in pairs)
        fits = 0 < rows <= spare_rows and self._can.can_undo(length)
        return [length - sequence.pending for sequence, _ in pairs] if fits else None

    def _objective(self, counts: list[int], rows: list[int]) -> float:
        seconds = max(self._seconds(rows, planning=True) + self._around, self._step_seconds)
        if self._can.undoable_rows is not None:
            seconds += self._rollback_seconds(counts)
        return sum(map(math.log, self._tokens)) - len(counts) * math.log(seconds)

    def _seconds(self, added: Sequence[int], *, planning: bool = False) -> float:
        """The pass, if each request has this many rows after its committed tokens."""
        rows, sequences, cells, row_cells, prompt_rows, *_ = plain = self._plain
        lengths, states = [], 0
        for request, count in zip(self._requests, added, strict=True):
            sequence = request.sequence
            each = sequence.rows_per_token
            rows += count * each
            row_cells += count * each * len(sequence.tokens)
            if self._can.splits_uneven_batches:
                lengths += [sequence.pending + count] * each
                states += each * (count and not self._can.can_undo(lengths[-1]))
        passes = split_by_length([*lengths, *self._prompt_lengths]) if lengths else ()
        reshapes = planning and self._planner.reshapes(rows, plain.rows)
        shape = BatchShape(
            rows, sequences, cells, row_cells, prompt_rows, passes, reshapes, states, self._branches
        )
        return self._cost_model.seconds(shape, optimistic=planning)

    def _rollback_seconds(self, counts: list[int]) -> float:
        """A miss restores a saved state, and the next pass computes the kept tokens again."""
        seconds = 0.0
        for index, (request, count) in enumerate(zip(self._requests, counts, strict=True)):
            sequence = request.sequence
            if count and not self._can.can_undo(sequence.pending + count):
                held = request.draft.acceptance[self.nodes[index][-1]]
                again = max(0.0, sequence.pending - 1 + self._tokens[index] - held * (count + 1))
                seconds += sequence.rows_per_token * (1 - held) * self._cost_model.state.mean()
                seconds += again * self._row_seconds
        return seconds


def _shape_of(requests: Sequence[DraftRequest]) -> BatchShape:
    """Of a plain pass that holds only these."""
    sequences = [r.sequence for r in requests for _ in range(r.sequence.rows_per_token)]
    cells = sum([len(sequence.tokens) for sequence in sequences])
    return BatchShape(sum([s.pending for s in sequences]), len(sequences), cells, cells)


def _by_probability(acceptance: Sequence[float]) -> list[int]:
    nodes = sorted(range(len(acceptance)), key=acceptance.__getitem__, reverse=True)
    return [node for node in nodes if acceptance[node] > 0]
