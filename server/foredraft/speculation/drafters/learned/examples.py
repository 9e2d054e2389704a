"""The target's top candidates at recent positions: a table to look up, and data to train on."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An example has this many tokens of context, the last one first, and this many candidates.
CONTEXT, LABELS = 4, 6
# Logits are linear in the last hidden state, so a few hundred of them stand in for it.
PROBES = 512
NO_PARENT = -1

_FIELDS: dict[str, tuple[type[np.generic], tuple[int, ...]]] = {
    "contexts": (np.int32, (CONTEXT,)),
    "labels": (np.int32, (LABELS,)),
    "shares": (np.float16, (LABELS,)),
    # From the row that the context's last token came from. Zeros where that is not known.
    "probed": (np.float16, (PROBES,)),
    # The number of the example that this one continues.
    "parents": (np.int64, ()),
}
EXAMPLE_BYTES = sum(np.zeros(shape, kind).nbytes for kind, shape in _FIELDS.values())
# A lookup reads a token's latest examples, and this many candidates of each.
_LOOKED_UP, _VOTING_LABELS = 24, 3
# An example's vote by how many of its last tokens match, and the factor for one of the same text.
_VOTES, _OWN_VOTE = np.array([0, 1, 3.3, 7.4, 12]), 2.5


class Examples:
    """A ring. Examples are numbered from 0 for good, and number n lies at n % capacity."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.total = capacity, 0
        self.arrays: dict[str, NDArray[Any]] = {
            name: np.zeros((capacity, *shape), kind) for name, (kind, shape) in _FIELDS.items()
        }
        self._by_token: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_LOOKED_UP))

    def __len__(self) -> int:
        return min(self.total, self.capacity)

    @property
    def oldest(self) -> int:
        return self.total - len(self)

    def add(self, context: Sequence[int], **fields: Any) -> int:
        """Returns the example's number."""
        for name, value in (("contexts", context), *fields.items()):
            self.arrays[name][self.total % self.capacity] = value
        self._by_token[context[0]].append(self.total)
        self.total += 1
        return self.total - 1

    def read(self, name: str, numbers: NDArray[np.int64]) -> NDArray[Any]:
        return self.arrays[name].take(numbers, axis=0, mode="wrap")

    def look_up(self, context: Sequence[int], own_from: int) -> dict[int, float]:
        """What came after such a context, with shares that add up to less the less is known."""
        if context[0] not in self._by_token:
            return {}
        numbers = np.array(self._by_token[context[0]])
        # One that was overwritten since no longer matches, and so has no vote.
        votes = _VOTES[(self.read("contexts", numbers) == context).cumprod(axis=1).sum(axis=1)]
        votes[numbers >= own_from] *= _OWN_VOTE
        shares = self.read("shares", numbers)[:, :_VOTING_LABELS] * votes[:, None]
        labels = self.read("labels", numbers)[:, :_VOTING_LABELS]
        found: dict[int, float] = defaultdict(float)
        shares /= votes.sum() + 1
        for token, share in zip(labels.ravel().tolist(), shares.ravel().tolist(), strict=True):
            found[token] += share
        return found

    def stored(self, most: int) -> dict[str, NDArray[Any]]:
        """A copy of the latest ones, oldest first and numbered from 0."""
        first = max(self.oldest, self.total - most)
        arrays = {name: self.read(name, np.arange(first, self.total)) for name in _FIELDS}
        arrays["parents"] = np.maximum(arrays["parents"] - first, NO_PARENT)
        return arrays

    def restore(self, arrays: Mapping[str, NDArray[Any]], vocabulary_size: int) -> None:
        """Into an empty ring. Raises `ValueError` or `KeyError` if they are not from `stored`."""
        count = len(arrays["parents"])
        for name, (kind, shape) in _FIELDS.items():
            if arrays[name].shape != (count, *shape) or arrays[name].dtype != kind:
                raise ValueError(f"its {name} have the wrong shape or type")
            self.arrays[name][:count] = arrays[name]
        tokens = np.hstack([arrays["contexts"], arrays["labels"]])
        if count and not 0 <= tokens.min() <= tokens.max() < vocabulary_size:
            raise ValueError("it holds a token outside the vocabulary")
        if not ((arrays["shares"] >= 0) & (arrays["shares"] <= 1)).all():
            raise ValueError("it holds a share outside 0 to 1")
        if (arrays["parents"] >= np.arange(count)).any():
            raise ValueError("it holds an example that continues a later one")
        for number, token in enumerate(arrays["contexts"][:, 0].tolist()):
            self._by_token[token].append(number)
        self.total = count
