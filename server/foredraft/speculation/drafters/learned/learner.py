"""All that has been learned of one model under one cache salt."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.speculation.drafters.learned.basis import RANK, Basis
from foredraft.speculation.drafters.learned.examples import EXAMPLE_BYTES, Examples
from foredraft.speculation.drafters.learned.head import MATRICES, Frame, Head
from foredraft.speculation.drafters.learned.optimizer import Floats
from foredraft.speculation.drafters.learned.trainer import BATCH, Trainer, first_weights, frame_of

CAPACITY = 49_152
# A text repeats itself once this many tokens do.
REPEAT = 8
# A head is first trained on this many examples, and again after this many more.
_FIRST_EXAMPLES, _MORE_EXAMPLES = 1000, 200
# Training takes this many examples for each new one, and this share of them are new.
_EPOCHS, _NEW_SHARE = 5, 0.4
# The learning rate falls with the root of the examples seen, from this at this many.
_RATE, _RATE_FROM, _LEAST_RATE = 2e-3, 10_000, 4e-4
# A long spell of training hands over a new head after this many steps.
_STEPS_PER_HEAD = 250


def learner_bytes(vocabulary_size: int) -> int:
    """The most that one learner holds, with the copy of it that is made for its file."""
    weights = 4 * sum(rows * columns for rows, columns in MATRICES.values())
    # The head, the trainer's mean and AdamW's three arrays; and the embeddings of tokens met.
    training = 5 * weights + 4 * RANK * min(vocabulary_size, CAPACITY)
    return 2 * (CAPACITY * EXAMPLE_BYTES + weights + 4 * vocabulary_size) + training


class Learner:
    def __init__(self, vocabulary_size: int, capacity: int = CAPACITY) -> None:
        self.examples = Examples(capacity)
        self.basis: Basis | None = None
        self.head: Head | None = None
        self._counts = np.zeros(vocabulary_size, np.float32)
        self._weights: dict[str, Floats] | None = None
        self._trainer: Trainer | None = None
        # The number of the first example that no training has seen, and how many went before 0.
        self._untrained = self._forgotten = 0
        self._met: set[int] = set()

    def meets_anew(self, tokens: Sequence[int]) -> bool:
        """Whether these last tokens of a text have not come up lately. Text that is written again
        and again would push all else out of the examples, and `suffix` drafts it anyway."""
        if (key := hash(tuple(tokens[-REPEAT:]))) in self._met:
            return False
        if len(self._met) >= self.examples.capacity:
            self._met.clear()
        self._met.add(key)
        return True

    def add(
        self,
        context: Sequence[int],
        labels: NDArray[np.intp],
        shares: Floats,
        probed: Floats | None,
        parent: int,
    ) -> int:
        """Returns the example's number."""
        np.add.at(self._counts, labels, shares)
        state = 0 if probed is None else probed
        return self.examples.add(
            context, labels=labels, shares=shares, probed=state, parents=parent
        )

    def shares_of(self, tokens: NDArray[np.intp]) -> Floats:
        """About how much of all text each token is."""
        return (self._counts.take(tokens, mode="clip") + 0.2) / self._counted

    def share_of(self, token: int) -> float:
        return (float(self._counts[min(token, len(self._counts) - 1)]) + 0.2) / self._counted

    @property
    def _counted(self) -> int:
        return self._forgotten + self.examples.total + 1000

    @property
    def has_training_to_do(self) -> bool:
        least = _MORE_EXAMPLES if self._weights else _FIRST_EXAMPLES
        return self.examples.total - self._untrained >= least

    def train(
        self,
        basis: Basis,
        epochs: float = _EPOCHS,
        on_progress: Callable[[int, int], None] = lambda *_: None,
    ) -> Generator[None, None, None]:
        """On the examples so far. More may be added between its pieces of work."""
        examples, self.basis = self.examples, self.basis or basis
        first, end = max(self._untrained, examples.oldest), examples.total
        frame = yield from frame_of(examples, self._counts, self.basis)
        trainer = self._trainer = self._trainer or Trainer(
            self.basis, self._weights or first_weights(), trained=bool(self._weights)
        )
        pick, new = np.random.default_rng(end).integers, int(_NEW_SHARE * BATCH)
        rate = max(_LEAST_RATE, _RATE * min(1, _RATE_FROM / (self._forgotten + end)) ** 0.5)
        steps = max(1, int(epochs * (end - first)) // BATCH)
        for step in range(1, steps + 1):
            latest = pick(min(max(first, examples.oldest), examples.total - 1), examples.total, new)
            numbers = np.concatenate([latest, pick(examples.oldest, examples.total, BATCH - new)])
            yield from trainer.learn(examples, numbers, frame, rate)
            on_progress(step, steps)
            if step % _STEPS_PER_HEAD == 0 or step == steps:
                self._weights = trainer.weights
                self.head = Head(self.basis, frame, trainer.weights)
                self._untrained = first + (end - first) * step // steps
                yield

    def stored(self) -> dict[str, NDArray[Any]]:
        """A copy."""
        arrays = self.examples.stored(CAPACITY)
        dropped = self.examples.total - len(arrays["parents"])
        marks = [max(0, self._untrained - dropped), self._forgotten + dropped]
        arrays |= {"counts": self._counts.copy()}
        if self.basis and self._weights and self.head:
            arrays |= self.basis.arrays | {n: w.copy() for n, w in self._weights.items()}
            arrays |= {f"frame.{name}": value for name, value in vars(self.head.frame).items()}
        return arrays | {"marks": np.array(marks)}

    def restore(self, arrays: Mapping[str, NDArray[Any]], basis: Basis | None) -> None:
        """Raises `ValueError` or `KeyError` if they are not from `stored`."""
        if not all(np.isfinite(a).all() for a in arrays.values() if a.dtype.kind == "f"):
            raise ValueError("it holds numbers that are not finite")
        self.examples.restore(arrays, len(self._counts))
        self._counts[:] = arrays["counts"].reshape(self._counts.shape)
        self._untrained, self._forgotten = map(int, arrays["marks"])
        if min(self._counts.min(), self._untrained, self._forgotten) < 0:
            raise ValueError("it holds a negative count")
        if basis:
            self.basis = basis
            self._weights = {
                name: arrays[name].astype(np.float32, casting="no", copy=False).reshape(shape)
                for name, shape in MATRICES.items()
            }
            frame = Frame(**{field.name: arrays[f"frame.{field.name}"] for field in fields(Frame)})
            frame.check(len(self._counts))
            basis.remember(frame.tokens, frame.vocabulary * np.float32(RANK**0.5))
            self.head = Head(basis, frame, self._weights)
