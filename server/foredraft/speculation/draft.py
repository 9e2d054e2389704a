"""The draft tokens for one sequence in one step."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from operator import mul

from foredraft.contracts.runner import ROOT
from foredraft.speculation.acceptance import AcceptanceModel, Estimate, TokenFeatures


class Draft:
    """A tree in parallel lists, parents first. Usually it is a chain.

    All drafters add to the same tree, so that a token that two of them propose costs one row.
    """

    __slots__ = ("acceptance", "children", "estimates", "parents", "sources", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        # The probability that the token is accepted, and with it all those before it.
        self.acceptance: list[float] = []
        # The first drafter that proposed it, and an estimate for each that did.
        self.sources: list[str] = []
        self.estimates: list[tuple[Estimate, ...]] = []
        # By node, and ROOT: the children by their token.
        self.children: dict[int, dict[int, int]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def proposals(self) -> int:
        """A token counts once for each drafter that has it."""
        return sum(map(len, self.estimates))

    def add(self, parent: int, token: int, features: TokenFeatures, model: AcceptanceModel) -> int:
        """Returns the token's node. Its probability comes at the expense of its siblings'."""
        siblings, reached = self.children.get(parent), self.reached(parent)
        node = self.child(parent, token)
        if not (siblings and reached):
            if node is None:
                node = self.append(parent, token, features.drafter, model.estimate(features))
            return node
        earlier = None if node is None else self.acceptance[node] / reached
        others = [other for other in siblings.values() if other != node]
        rivals = [other for other in others if self.sources[other] != features.drafter]
        rival = max([self.acceptance[other] for other in rivals], default=0.0) / reached
        estimate = model.estimate(features, earlier, rival)
        if node is None:
            node = self.append(parent, token, features.drafter, estimate)
        else:
            self.estimates[node] += (estimate,)
        probability = estimate.probability
        if not features.revises:
            own = sum([self.acceptance[other] for other in others if other not in rivals])
            probability = max(0.0, min(probability, 1 - own / reached))
            left = min(1.0, (1 - probability) / (1.001 - (earlier or 0.0)))
            for other in rivals:
                self.revise(other, self.acceptance[other] * left)
        self.revise(node, probability * reached)
        return node

    def append(self, parent: int, token: int, source: str, estimate: Estimate) -> int:
        """Adds a token that the parent does not have yet."""
        node = self.children.setdefault(parent, {})[token] = len(self.tokens)
        self.acceptance.append(estimate.probability * self.reached(parent))
        self.tokens.append(token)
        self.parents.append(parent)
        self.sources.append(source)
        self.estimates.append((estimate,))
        return node

    def add_chain(
        self, parent: int, tokens: Sequence[int], features: TokenFeatures, model: AcceptanceModel
    ) -> int:
        """`add` for each token in turn, but quicker. Returns the last node."""
        done = 0
        while done < len(tokens) and parent in self.children:
            parent, done = self.add(parent, tokens[done], features, model), done + 1
        if not (tokens := tokens[done:]):
            return parent
        first, estimate = len(self.tokens), model.estimate(features)
        parents = [parent, *range(first, first + len(tokens) - 1)]
        factors = [estimate.probability] * len(tokens)
        self.acceptance += islice(accumulate(factors, mul, initial=self.reached(parent)), 1, None)
        self.tokens += tokens
        self.parents += parents
        self.sources += [features.drafter] * len(tokens)
        self.estimates += [(estimate,)] * len(tokens)
        for node, (above, token) in enumerate(zip(parents, tokens, strict=True), first):
            self.children[above] = {token: node}
        return len(self.tokens) - 1

    def revise(self, node: int, acceptance: float) -> None:
        """What lies below the node keeps its probability from there."""
        before, self.acceptance[node] = self.acceptance[node], acceptance
        below = list(self.children.get(node, {}).values()) if before else []
        for each in below:
            self.acceptance[each] = min(acceptance, self.acceptance[each] * acceptance / before)
            below += self.children.get(each, {}).values()

    def score(self, committed: Sequence[int]) -> None:
        """Teaches the acceptance model what the sampled tokens say of these, verified or not."""
        judged, right, node = list[Estimate](), list[Estimate](), ROOT
        for token in committed:
            siblings = self.children.get(node, {})
            for child in siblings.values():
                judged += self.estimates[child]
            if token not in siblings:
                break
            node = siblings[token]
            right += self.estimates[node]
        for estimate, trials in Counter(judged).items():
            estimate.learn(right.count(estimate), trials)

    def reached(self, node: int) -> float:
        """The probability that verification gets as far as this node, or ROOT."""
        return 1.0 if node == ROOT else self.acceptance[node]

    def child(self, parent: int, token: int) -> int | None:
        siblings = self.children.get(parent)
        return siblings.get(token) if siblings else None

    def likeliest_child(self, parent: int) -> int | None:
        siblings = self.children.get(parent)
        return max(siblings.values(), key=self.acceptance.__getitem__) if siblings else None

    def likeliest_chain(self, limit: int) -> list[int]:
        chain: list[int] = []
        node = self.likeliest_child(ROOT)
        while node is not None and len(chain) < limit and self.acceptance[node] > 0:
            chain.append(node)
            node = self.likeliest_child(node)
        return chain

    def path_to(self, node: int) -> list[int]:
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def leaves(self) -> list[int]:
        return [node for node in range(len(self.tokens)) if node not in self.children]

    @property
    def is_chain(self) -> bool:
        return len(self.children) == len(self.tokens)

    def subtree(self, nodes: Iterable[int]) -> "Draft":
        """A copy of these nodes, which must include their ancestors."""
        part, renumbered = Draft(), {ROOT: ROOT}
        for node in sorted(nodes):
            parent, token = renumbered[self.parents[node]], self.tokens[node]
            renumbered[node] = part.children.setdefault(parent, {})[token] = len(part.tokens)
            part.tokens.append(token)
            part.parents.append(parent)
            part.acceptance.append(self.acceptance[node])
            part.sources.append(self.sources[node])
            part.estimates.append(self.estimates[node])
        return part
