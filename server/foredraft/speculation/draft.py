"""The draft tokens for one sequence in one step."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from operator import mul

from foredraft.contracts.runner import ROOT


class Draft:
    """A tree in parallel lists, parents first. Usually it is a chain.

    All drafters add to the same tree, so that a token that two of them propose costs one row.
    """

    __slots__ = ("acceptance", "buckets", "children", "parents", "sources", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        # The estimated probability that the token is accepted, and with it all those before it.
        self.acceptance: list[float] = []
        self.sources: list[str] = []
        # The buckets whose acceptance rates this token is evidence for.
        self.buckets: list[tuple[Hashable, ...]] = []
        # By node, and ROOT: the children by their token.
        self.children: dict[int, dict[int, int]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def copy(self) -> "Draft":
        other = Draft()
        if self.tokens:
            other.tokens, other.parents = self.tokens.copy(), self.parents.copy()
            other.acceptance, other.sources = self.acceptance.copy(), self.sources.copy()
            other.buckets = self.buckets.copy()
            other.children = {node: below.copy() for node, below in self.children.items()}
        return other

    def proposed_since(self, earlier: "Draft") -> int:
        """How many tokens were added to a copy of `earlier`, or proposed there again."""
        again = sum(own != old for own, old in zip(self.buckets, earlier.buckets, strict=False))
        return again + len(self) - len(earlier)

    def outcomes(self, committed: Sequence[int]) -> Iterator[tuple[Hashable, bool]]:
        """Whether each bucket was right, as far as the tokens that came can tell."""
        node = ROOT
        for token in committed:
            siblings = self.children.get(node, {})
            for proposed, child in siblings.items():
                for bucket in self.buckets[child]:
                    yield bucket, proposed == token
            if token not in siblings:
                return
            node = siblings[token]

    def add(self, parent: int, token: int, source: str, bucket: Hashable, chance: float) -> int:
        """`chance` is that of acceptance once the parent is accepted."""
        acceptance = chance if parent == ROOT else chance * self.acceptance[parent]
        siblings = self.children.setdefault(parent, {})
        node = siblings.get(token)
        if node is None:
            node = siblings[token] = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(parent)
            self.acceptance.append(acceptance)
            self.sources.append(source)
            self.buckets.append((bucket,))
        else:
            self.buckets[node] += (bucket,)
            self.acceptance[node] = max(self.acceptance[node], acceptance)
        return node

    def revise(self, node: int, acceptance: float) -> None:
        """What lies below the node keeps its chance from there."""
        before, self.acceptance[node] = self.acceptance[node], acceptance
        below = list(self.children.get(node, {}).values()) if before else []
        for each in below:
            self.acceptance[each] = min(acceptance, self.acceptance[each] * acceptance / before)
            below += self.children.get(each, {}).values()

    def add_chain(
        self, parent: int, tokens: Sequence[int], source: str, bucket: Hashable, chance: float
    ) -> None:
        """`add` for each token in turn, below a node that has no children yet."""
        first = len(self.tokens)
        parents = [parent, *range(first, first + len(tokens))][:-1]
        self.tokens += tokens
        self.parents += parents
        self.acceptance += islice(
            accumulate([chance] * len(tokens), mul, initial=self.acceptance[parent]), 1, None
        )
        self.sources += [source] * len(tokens)
        self.buckets += [(bucket,)] * len(tokens)
        for node, (above, token) in enumerate(zip(parents, tokens, strict=True), first):
            self.children[above] = {token: node}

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
        """These nodes alone, which must include their ancestors."""
        nodes = sorted(nodes)
        if len(nodes) == len(self.tokens):
            return self
        part, renumbered = Draft(), {ROOT: ROOT}
        for node in nodes:
            parent = renumbered[self.parents[node]]
            renumbered[node] = len(part.tokens)
            part.children.setdefault(parent, {})[self.tokens[node]] = len(part.tokens)
            part.tokens.append(self.tokens[node])
            part.parents.append(parent)
            part.acceptance.append(self.acceptance[node])
            part.sources.append(self.sources[node])
            part.buckets.append(self.buckets[node])
        return part
