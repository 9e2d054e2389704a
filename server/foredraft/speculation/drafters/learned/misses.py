"""What the rows of rejected draft tokens say of the tokens to come.

A rejected token often means what the sampled one does, so that the same word follows both. Or it
was only early, and its row says what follows it once it has come.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.speculation.draft import Draft
from foredraft.speculation.drafters.learned.basis import Basis

_MOST_MISSES = 6
# What a row counts for when its token has nothing in common with the one in its place.
_LEAST_SIMILARITY = 0.3


@dataclass(frozen=True, slots=True)
class Miss:
    token: int
    # 0 if it stood where the last sampled token does, and 1 if just after that.
    depth: int
    # The likeliest tokens of its row, and their shares.
    labels: list[int]
    shares: list[float]


def rejected_nodes(draft: Draft, last: int) -> list[tuple[int, int]]:
    """The nodes just past the last accepted one, and their children, each with its depth."""
    first = draft.children.get(last, {}).values()
    second = [child for node in first for child in draft.children.get(node, {}).values()]
    return [*((node, 0) for node in first), *((node, 1) for node in second)][:_MOST_MISSES]


def votes_of(
    misses: Sequence[Miss], last: int, depth: int, basis: Basis | None
) -> tuple[dict[int, float], dict[int, float]]:
    """For the token after `last`: from rows of that same token, and from others in its place."""
    same: dict[int, float] = {}
    alike: dict[int, float] = {}
    for miss in misses:
        if miss.token == last:
            votes, weight = same, 1.0
        elif miss.depth == depth:
            similarity = max(0.0, basis.cosine_similarity(miss.token, last)) if basis else 0.0
            votes, weight = alike, _LEAST_SIMILARITY + similarity
        else:
            continue
        for token, share in zip(miss.labels, miss.shares, strict=True):
            votes[token] = max(votes.get(token, 0.0), weight * share)
    return same, alike
