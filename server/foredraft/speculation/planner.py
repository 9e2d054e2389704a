"""Picks the draft tokens that maximise expected tokens per second, across all requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.contracts.runner import ROOT, RunnerLimits
from foredraft.kv_cache.cache import Capabilities
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest, Prices

# Estimates are noisy, and picking the best of them is optimistic: a plan must beat plain
# decoding by this much, also with its chances discounted. See `Trust`.
_MARGIN = 1.01
# One request's draft slows the others' steps, and a group is done only when its slowest member is.
# So each further request discounts what an accepted token is worth, down to a floor.
_DISCOUNT_PER_REQUEST, _LEAST_WORTH = 0.12, 0.65


@dataclass
class StepCosts:
    """Running means of what a step takes besides its pass, in seconds."""

    # Scheduling and the like, once a step.
    fixed: float = 0.0
    # Drafting, planning and learning for one sequence.
    draft: float = 0.0
    # The part of that which goes to studying rows, and is spent whether or not a step drafts.
    study: float = 0.0
    # Sampling and emitting one token.
    token: float = 0.0
    # Opening and closing one extra branch of a tree.
    branch: float = 0.0
    # Saving a recurrent state; restoring it takes as long again.
    save: float = 0.0

    def observe(self, name: str, seconds: float) -> None:
        mean: float = getattr(self, name)
        setattr(self, name, mean + 0.05 * (min(seconds, 4 * mean) - mean) if mean else seconds)


@dataclass(frozen=True)
class Plan:
    # For each request: the tokens to verify, and the rows of padding after them.
    drafts: list[Draft]
    padding: list[int]


@dataclass
class _Pass:
    """A pass as the planner builds it up."""

    rows: int = 0
    sequences: int = 0
    cells: int = 0
    row_cells: int = 0
    tokens: float = 0.0
    # What an accepted token adds to `tokens`.
    worth: float = 1.0
    extra_seconds: float = 0.0
    spare_branches: int = 0
    nodes: list[list[int]] = field(default_factory=list)


class Planner:
    def __init__(self, curve: CostCurve, limits: RunnerLimits) -> None:
        self.curve = curve
        self.costs = StepCosts()
        self.can_branch = limits.spare_branches > 0
        self._limits = limits
        self._can = Capabilities.of(limits)
        # The width of the last pass, and the share of recent passes that held no draft.
        self.last_rows = 0
        self._plain_share = 1.0

    def most_draft_tokens(self, rows_per_token: int) -> int:
        """What one pass can verify for a sequence that runs alone."""
        return max(0, self._limits.output_rows // rows_per_token - 1)

    def note_pass(self, rows: int, *, plain: bool) -> None:
        self.last_rows = rows
        self._plain_share += 0.1 * (plain - self._plain_share)

    def _reshaping(self, rows: int, plain_rows: int) -> float:
        """Changing the width costs now, and again if the next pass goes back to plain.

        A device that replays graphs must then also capture the plain one again.
        """
        going_back = self._plain_share * (1 + self._limits.captures_graphs)
        changes = (rows != self.last_rows) + going_back * (rows != plain_rows)
        return changes * self.curve.reshape_seconds

    def prices(self, requests: Sequence[DraftRequest]) -> Prices:
        plain = self._plain(requests)
        # The first rows are the cheapest, and most drafts of new text have no more.
        row = (self.curve.seconds(plain.rows + 2) - self.curve.seconds(plain.rows)) / 2
        row = max(row, 0.0) + self.curve.row_seconds(plain.cells / plain.rows)
        row -= self.curve.row_seconds()
        seconds, tokens = self._seconds(plain), plain.tokens
        worthwhile = row * tokens / seconds / plain.worth
        for request in requests:
            likely = [chance for chance in request.draft.acceptance if chance > worthwhile]
            tokens += plain.worth * sum(likely)
            seconds += row * len(likely)
        return Prices(plain.worth * seconds / tokens, row)

    def plan(self, requests: Sequence[DraftRequest], spare_rows: int, *, prefilling: bool) -> Plan:
        if not any(request.draft for request in requests):
            return Plan([request.draft for request in requests], [0] * len(requests))
        current = self._plain(requests)
        current.spare_branches = self._limits.spare_branches
        spare_rows += current.rows
        for index, request in enumerate(requests):
            if not request.measured:
                self._follow_schedule(current, index, request, spare_rows)
        padding = [0] * len(requests)
        if any(request.measured and request.draft for request in requests):
            if self._can.splits_uneven_batches:
                padding = self._choose_length(current, requests, spare_rows)
            else:
                self._choose_nodes(current, requests, spare_rows, prefilling)
        drafts = [r.draft.subtree(nodes) for r, nodes in zip(requests, current.nodes, strict=True)]
        return Plan(drafts, padding)

    def _plain(self, requests: Sequence[DraftRequest]) -> _Pass:
        worth = max(_LEAST_WORTH, 1 - _DISCOUNT_PER_REQUEST * (len(requests) - 1))
        plain = _Pass(tokens=len(requests), worth=worth, nodes=[[] for _ in requests])
        for request in requests:
            context = len(request.sequence.tokens) * request.sequence.rows_per_token
            plain.rows += request.sequence.pending * request.sequence.rows_per_token
            plain.sequences += request.sequence.rows_per_token
            plain.cells += context
            plain.row_cells += request.sequence.pending * context
        return plain

    def _seconds(self, current: _Pass) -> float:
        seconds = self.curve.seconds(
            current.rows, current.cells, current.row_cells, current.sequences
        )
        seconds *= self.curve.exploration_bonus(current.rows)
        return (
            seconds + current.extra_seconds + self.costs.fixed + self.costs.token * current.tokens
        )

    def _take(self, current: _Pass, index: int, request: DraftRequest, node: int) -> None:
        current.nodes[index].append(node)
        current.rows += request.sequence.rows_per_token
        current.row_cells += len(request.sequence.tokens) * request.sequence.rows_per_token
        current.tokens += current.worth * request.draft.acceptance[node]

    def _follow_schedule(
        self, current: _Pass, index: int, request: DraftRequest, rows: int
    ) -> None:
        """`fixed` and `heuristic` send all that their limit allows, whatever it costs."""
        draft = request.draft
        limit = min(request.limit, (rows - current.rows) // request.sequence.rows_per_token)
        nodes = draft.likeliest_chain(limit)
        if not draft.is_chain and len(set(draft.sources)) == 1:
            tree = sorted(range(len(draft)), key=lambda node: -draft.acceptance[node])[:limit]
            tree = [node for node in tree if draft.acceptance[node] > 0]
            branches = (len(draft.subtree(tree).leaves()) - 1) * request.sequence.rows_per_token
            if 0 <= branches <= current.spare_branches:
                current.spare_branches -= branches
                nodes = tree
        if len(nodes) >= request.config.draft_min:
            for node in nodes:
                self._take(current, index, request, node)

    def _choose_nodes(
        self, current: _Pass, requests: Sequence[DraftRequest], rows: int, prefilling: bool
    ) -> None:
        """Adds nodes from the likeliest down, and keeps the prefix with the best rate.

        A node is never likelier than its parent, so every prefix is a set of whole trees.
        """
        candidates = sorted(
            (-chance, node, index)
            for index, request in enumerate(requests)
            if request.measured
            for node, chance in enumerate(request.draft.acceptance)
            if chance > 0
        )
        base_rows, sure_tokens = current.rows, current.tokens
        base_seconds = self._seconds(current) + self._reshaping(base_rows, base_rows)
        best_rate = least_rate = _MARGIN * current.tokens / base_seconds
        best = [len(nodes) for nodes in current.nodes]
        # By request: the nodes taken so far, and whether each has a child yet.
        forked: list[dict[int, bool]] = [{ROOT: False} for _ in requests]
        for _, node, index in candidates:
            request, taken = requests[index], forked[index]
            parent = request.draft.parents[node]
            if parent not in taken or len(taken) > request.limit:
                continue
            if current.rows + request.sequence.rows_per_token > rows:
                break
            if taken[parent]:
                if current.spare_branches < request.sequence.rows_per_token:
                    continue
                current.spare_branches -= request.sequence.rows_per_token
                current.extra_seconds += self.costs.branch * request.sequence.rows_per_token
            taken[parent], taken[node] = True, False
            self._take(current, index, request, node)
            seconds = self._seconds(current) + self._reshaping(current.rows, base_rows)
            if prefilling:
                # The prefill has used up the rows that hide behind the weights.
                added = (current.rows - base_rows) * self.curve.row_seconds()
                seconds = max(seconds, base_seconds + added)
            trust, chance = request.sequence.draft_state.trust, request.draft.acceptance[node]
            sure_tokens += current.worth * trust.discount(chance, current.worth)
            if (
                current.tokens > best_rate * seconds
                and sure_tokens > least_rate * seconds
                and (len(requests) > 1 or len(taken) > request.config.draft_min)
            ):
                best_rate, best = current.tokens / seconds, [len(n) for n in current.nodes]
        for request, nodes, count in zip(requests, current.nodes, best, strict=True):
            del nodes[count if count >= request.config.draft_min else 0 :]

    def _choose_length(
        self, current: _Pass, requests: Sequence[DraftRequest], rows: int
    ) -> list[int]:
        """For recurrent models: tries each entry length, with short drafts padded to it or not."""
        chains = [
            request.draft.likeliest_chain(request.limit) if request.measured else nodes
            for request, nodes in zip(requests, current.nodes, strict=True)
        ]
        padding = [0] * len(requests)
        least_rate = _MARGIN * self._recurrent_rate(current, requests, current.nodes, padding)
        best_rate = least_rate
        for length in range(
            2, max(r.sequence.pending + len(c) for r, c in zip(requests, chains, strict=True)) + 1
        ):
            cut = [
                chain[: max(0, length - request.sequence.pending)] if request.measured else chain
                for request, chain in zip(requests, chains, strict=True)
            ]
            cut = [
                c if len(c) >= r.config.draft_min else []
                for r, c in zip(requests, cut, strict=True)
            ]
            lengths = [r.sequence.pending + len(c) for r, c in zip(requests, cut, strict=True)]
            options = [[0] * len(requests)]
            if self._can.can_undo(length) and min(lengths) < length:
                options.append([max(0, length - own) for own in lengths])
            for pads in options:
                total = sum(
                    (n + p) * r.sequence.rows_per_token
                    for n, p, r in zip(lengths, pads, requests, strict=True)
                )
                rate = self._recurrent_rate(current, requests, cut, pads) if total <= rows else 0
                if rate > best_rate and (
                    self._recurrent_rate(current, requests, cut, pads, wary=True) > least_rate
                ):
                    best_rate, current.nodes, padding = rate, cut, pads
        return padding

    def _recurrent_rate(
        self,
        plain: _Pass,
        requests: Sequence[DraftRequest],
        chains: list[list[int]],
        pads: list[int],
        *,
        wary: bool = False,
    ) -> float:
        tokens, seconds, row_cells = 0.0, self.costs.fixed, 0
        lengths: list[int] = []
        for request, chain, pad in zip(requests, chains, pads, strict=True):
            chances = [request.draft.acceptance[node] for node in chain]
            if wary and request.measured:
                trust = request.sequence.draft_state.trust
                chances = [trust.discount(chance, plain.worth) for chance in chances]
            expected = 1 + sum(chances)
            length = request.sequence.pending + len(chain) + pad
            tokens += 1 + plain.worth * (expected - 1)
            lengths += [length] * request.sequence.rows_per_token
            row_cells += length * len(request.sequence.tokens) * request.sequence.rows_per_token
            if chain and not self._can.can_undo(length):
                # A miss restores the state, and the next pass computes the kept tokens again.
                miss = 1 - chances[-1]
                again = request.sequence.pending - 1 + expected - (1 - miss) * (len(chain) + 1)
                replay = max(0.0, again) * self.curve.row_seconds(len(request.sequence.tokens))
                seconds += request.sequence.rows_per_token * (self.costs.save * (1 + miss) + replay)
        # llama.cpp runs one pass for each distinct length.
        done = 0
        for length in sorted(set(lengths)):
            rows = (length - done) * sum(own >= length for own in lengths)
            seconds += self.curve.seconds(rows) * self.curve.exploration_bonus(rows)
            done = length
        seconds += self.curve.seconds(0, plain.cells, row_cells, plain.sequences)
        seconds += self.costs.token * tokens
        return tokens / (seconds + self._reshaping(sum(lengths), plain.rows))
