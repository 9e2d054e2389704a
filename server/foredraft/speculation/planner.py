"""Picks the guesses that maximise expected tokens per second, across all requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.contracts.runner import ROOT, RunnerLimits
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.draft import Draft
from foredraft.speculation.session import Prices, Session

# Estimates are noisy, and picking the best of them is optimistic: a plan must beat plain
# decoding by this much.
_MARGIN = 1.01
# One request's guess slows the others' steps, and a group is done only when its slowest member is.
# So each further request discounts what an accepted guess is worth, down to a floor.
_DISCOUNT_PER_REQUEST, _LEAST_WORTH = 0.12, 0.65


@dataclass
class StepCosts:
    """Running means of what a step takes besides its pass, in seconds."""

    # Scheduling and the like, once a step.
    fixed: float = 0.0
    # Drafting, planning and learning for one sequence.
    draft: float = 0.0
    # Drawing and emitting one token.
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
    # For each session: the guesses to verify, and the rows of padding after them.
    drafts: list[Draft]
    padding: list[int]


@dataclass
class _Pass:
    """A pass as the planner builds it up."""

    rows: int = 0
    cells: int = 0
    row_cells: int = 0
    tokens: float = 0.0
    # What an accepted guess adds to `tokens`.
    worth: float = 1.0
    extra_seconds: float = 0.0
    spare_branches: int = 0
    nodes: list[list[int]] = field(default_factory=list)


class Planner:
    def __init__(self, curve: CostCurve, limits: RunnerLimits) -> None:
        self.curve = curve
        self.costs = StepCosts()
        self._limits = limits
        # The width of the last pass, and the share of recent passes that held no guess.
        self.last_rows = 0
        self._plain_share = 1.0

    def note_pass(self, rows: int, *, plain: bool) -> None:
        self.last_rows = rows
        self._plain_share += 0.1 * (plain - self._plain_share)

    def _reshaping(self, rows: int, plain_rows: int) -> float:
        """Changing the width costs now, and again if the next pass goes back to plain."""
        changes = (rows != self.last_rows) + self._plain_share * (rows != plain_rows)
        return changes * self.curve.reshape_seconds

    def prices(self, sessions: Sequence[Session]) -> Prices:
        plain = self._plain(sessions)
        row = (self.curve.seconds(plain.rows + 3) - self.curve.seconds(plain.rows)) / 3
        row = max(row, 0.0) + self.curve.row_seconds(plain.cells / plain.rows)
        row -= self.curve.row_seconds()
        seconds, tokens = self._seconds(plain), plain.tokens
        worthwhile = row * tokens / seconds / plain.worth
        for session in sessions:
            likely = [reach for reach in session.draft.reach if reach > worthwhile]
            tokens += plain.worth * sum(likely)
            seconds += row * len(likely)
        return Prices(plain.worth * seconds / tokens, row)

    def plan(self, sessions: Sequence[Session], spare_rows: int, *, prefilling: bool) -> Plan:
        if not any(session.draft for session in sessions):
            return Plan([session.draft for session in sessions], [0] * len(sessions))
        current = self._plain(sessions)
        current.spare_branches = self._limits.spare_branches
        spare_rows += current.rows
        for index, session in enumerate(sessions):
            if not session.measured:
                self._follow_schedule(current, index, session, spare_rows)
        padding = [0] * len(sessions)
        if any(session.measured and session.draft for session in sessions):
            if self._limits.recurrent:
                padding = self._choose_length(current, sessions, spare_rows)
            else:
                self._choose_nodes(current, sessions, spare_rows, prefilling)
        drafts = [s.draft.subtree(nodes) for s, nodes in zip(sessions, current.nodes, strict=True)]
        return Plan(drafts, padding)

    def _plain(self, sessions: Sequence[Session]) -> _Pass:
        worth = max(_LEAST_WORTH, 1 - _DISCOUNT_PER_REQUEST * (len(sessions) - 1))
        plain = _Pass(tokens=len(sessions), worth=worth, nodes=[[] for _ in sessions])
        for session in sessions:
            context = len(session.tokens) * session.lanes
            plain.rows += session.pending * session.lanes
            plain.cells += context
            plain.row_cells += session.pending * context
        return plain

    def _seconds(self, current: _Pass) -> float:
        seconds = self.curve.seconds(current.rows, current.cells, current.row_cells)
        seconds *= self.curve.hope(current.rows)
        return (
            seconds + current.extra_seconds + self.costs.fixed + self.costs.token * current.tokens
        )

    def _take(self, current: _Pass, index: int, session: Session, node: int) -> None:
        current.nodes[index].append(node)
        current.rows += session.lanes
        current.row_cells += len(session.tokens) * session.lanes
        current.tokens += current.worth * session.draft.reach[node]

    def _follow_schedule(self, current: _Pass, index: int, session: Session, rows: int) -> None:
        """`fixed` and `heuristic` send all that their limit allows, whatever it costs."""
        draft = session.draft
        limit = min(session.limit, (rows - current.rows) // session.lanes)
        nodes = draft.likeliest_chain(limit)
        if not draft.is_chain and len(set(draft.sources)) == 1:
            tree = sorted(range(len(draft)), key=lambda node: -draft.reach[node])[:limit]
            tree = [node for node in tree if draft.reach[node] > 0]
            branches = (len(draft.subtree(tree).leaves()) - 1) * session.lanes
            if 0 <= branches <= current.spare_branches:
                current.spare_branches -= branches
                nodes = tree
        if len(nodes) >= session.config.draft_min:
            for node in nodes:
                self._take(current, index, session, node)

    def _choose_nodes(
        self, current: _Pass, sessions: Sequence[Session], rows: int, prefilling: bool
    ) -> None:
        """Adds guesses from the likeliest down, and keeps the prefix with the best rate.

        A guess is never likelier than its parent, so every prefix is a set of whole trees.
        """
        candidates = sorted(
            (-reach, node, index)
            for index, session in enumerate(sessions)
            if session.measured
            for node, reach in enumerate(session.draft.reach)
            if reach > 0
        )
        base_rows = current.rows
        base_seconds = self._seconds(current) + self._reshaping(base_rows, base_rows)
        best_rate = _MARGIN * current.tokens / base_seconds
        best = [len(nodes) for nodes in current.nodes]
        # By session: the nodes taken so far, and whether each has a child yet.
        forked: list[dict[int, bool]] = [{ROOT: False} for _ in sessions]
        for _, node, index in candidates:
            session, taken = sessions[index], forked[index]
            parent = session.draft.parents[node]
            if parent not in taken or len(taken) > session.limit:
                continue
            if current.rows + session.lanes > rows:
                break
            if taken[parent]:
                if current.spare_branches < session.lanes:
                    continue
                current.spare_branches -= session.lanes
                current.extra_seconds += self.costs.branch * session.lanes
            taken[parent], taken[node] = True, False
            self._take(current, index, session, node)
            seconds = self._seconds(current) + self._reshaping(current.rows, base_rows)
            if prefilling:
                # The prefill has used up the rows that hide behind the weights.
                added = (current.rows - base_rows) * self.curve.row_seconds()
                seconds = max(seconds, base_seconds + added)
            if current.tokens > best_rate * seconds and (
                len(sessions) > 1 or len(taken) > session.config.draft_min
            ):
                best_rate, best = current.tokens / seconds, [len(n) for n in current.nodes]
        for session, nodes, count in zip(sessions, current.nodes, best, strict=True):
            del nodes[count if count >= session.config.draft_min else 0 :]

    def _choose_length(self, current: _Pass, sessions: Sequence[Session], rows: int) -> list[int]:
        """For recurrent models: tries each span length, with short drafts padded to it or not."""
        chains = [
            session.draft.likeliest_chain(session.limit) if session.measured else nodes
            for session, nodes in zip(sessions, current.nodes, strict=True)
        ]
        padding = [0] * len(sessions)
        best_rate = _MARGIN * self._recurrent_rate(current, sessions, current.nodes, padding)
        for length in range(
            2, max(s.pending + len(c) for s, c in zip(sessions, chains, strict=True)) + 1
        ):
            cut = [
                chain[: max(0, length - session.pending)] if session.measured else chain
                for session, chain in zip(sessions, chains, strict=True)
            ]
            cut = [
                c if len(c) >= s.config.draft_min else []
                for s, c in zip(sessions, cut, strict=True)
            ]
            lengths = [s.pending + len(c) for s, c in zip(sessions, cut, strict=True)]
            options = [[0] * len(sessions)]
            if length <= self._limits.snapshot_rows and min(lengths) < length:
                options.append([max(0, length - own) for own in lengths])
            for pads in options:
                total = sum(
                    (n + p) * s.lanes for n, p, s in zip(lengths, pads, sessions, strict=True)
                )
                rate = self._recurrent_rate(current, sessions, cut, pads) if total <= rows else 0
                if rate > best_rate:
                    best_rate, current.nodes, padding = rate, cut, pads
        return padding

    def _recurrent_rate(
        self, plain: _Pass, sessions: Sequence[Session], chains: list[list[int]], pads: list[int]
    ) -> float:
        tokens, seconds, row_cells = 0.0, self.costs.fixed, 0
        lengths: list[int] = []
        for session, chain, pad in zip(sessions, chains, pads, strict=True):
            expected = 1 + sum(session.draft.reach[node] for node in chain)
            length = session.pending + len(chain) + pad
            tokens += 1 + plain.worth * (expected - 1)
            lengths += [length] * session.lanes
            row_cells += length * len(session.tokens) * session.lanes
            if chain and length > self._limits.snapshot_rows:
                # A miss restores the state, and the next pass computes the kept tokens again.
                miss = 1 - session.draft.reach[chain[-1]]
                again = session.pending - 1 + expected - (1 - miss) * (len(chain) + 1)
                replay = max(0.0, again) * self.curve.row_seconds(len(session.tokens))
                seconds += session.lanes * (self.costs.save * (1 + miss) + replay)
        # llama.cpp runs one pass for each distinct length.
        done = 0
        for length in sorted(set(lengths)):
            rows = (length - done) * sum(own >= length for own in lengths)
            seconds += self.curve.seconds(rows) * self.curve.hope(rows)
            done = length
        seconds += self.curve.seconds(0, plain.cells, row_cells) + self.costs.token * tokens
        return tokens / (seconds + self._reshaping(sum(lengths), plain.rows))
