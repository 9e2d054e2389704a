"""The guesses for one sequence in one step."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, islice
from operator import mul

from foredraft.contracts.runner import ROOT


class Draft:
    """A tree in parallel lists, parents first. Usually it is a chain.

    All drafters add to the same tree, so that a token that two of them guess costs one row.
    """

    __slots__ = ("children", "keys", "parents", "reach", "sources", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        # The estimated chance that the guess is accepted, and with it all those before it.
        self.reach: list[float] = []
        self.sources: list[str] = []
        # The classes of guess whose acceptance rates this one is evidence for.
        self.keys: list[tuple[Hashable, ...]] = []
        # By node, and ROOT: the children by their token.
        self.children: dict[int, dict[int, int]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, source: str, key: Hashable, chance: float) -> int:
        """`chance` is that of acceptance once the parent is accepted."""
        reach = chance if parent == ROOT else chance * self.reach[parent]
        siblings = self.children.setdefault(parent, {})
        node = siblings.get(token)
        if node is None:
            node = siblings[token] = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(parent)
            self.reach.append(reach)
            self.sources.append(source)
            self.keys.append((key,))
        else:
            self.keys[node] += (key,)
            self.reach[node] = max(self.reach[node], reach)
        return node

    def add_chain(
        self, parent: int, tokens: Sequence[int], source: str, key: Hashable, chance: float
    ) -> None:
        """`add` for each token in turn, below a guess that has no children yet."""
        first = len(self.tokens)
        parents = [parent, *range(first, first + len(tokens))][:-1]
        self.tokens += tokens
        self.parents += parents
        self.reach += islice(
            accumulate([chance] * len(tokens), mul, initial=self.reach[parent]), 1, None
        )
        self.sources += [source] * len(tokens)
        self.keys += [(key,)] * len(tokens)
        for node, (above, token) in enumerate(zip(parents, tokens, strict=True), first):
            self.children[above] = {token: node}

    def child(self, parent: int, token: int) -> int | None:
        siblings = self.children.get(parent)
        return siblings.get(token) if siblings else None

    def likeliest_child(self, parent: int) -> int | None:
        siblings = self.children.get(parent)
        return max(siblings.values(), key=self.reach.__getitem__) if siblings else None

    def likeliest_chain(self, limit: int) -> list[int]:
        chain: list[int] = []
        node = self.likeliest_child(ROOT)
        while node is not None and len(chain) < limit and self.reach[node] > 0:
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
            part.reach.append(self.reach[node])
            part.sources.append(self.sources[node])
            part.keys.append(self.keys[node])
        return part
