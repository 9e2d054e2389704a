"""Fits heads to a model's answers, and scores them on answers that they have not seen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.errors import TrainingError
from foredraft.llama.heads.medusa import BLOCK, Floats
from foredraft.training.answers import Answer
from foredraft.training.network import Network
from foredraft.training.output_layer import OutputLayer, whitening
from foredraft.training.teacher import Dataset

_HEADS, _MOST_RANK, _MOST_INNER = 3, 384, 768
_BATCH, _PEAK_RATE, _WARM_UP = 512, 3e-3, 0.05
# The answers to one prompt in this many are held out.
_HELD_OUT_STRIDE = 20
_WHITENING_ROWS = 20_000


@dataclass(frozen=True)
class Distilled:
    # As `write_heads` takes them.
    tensors: dict[str, NDArray[Any]]
    # At how many held-out positions the first head's best token was the model's likeliest token.
    hits: int
    trials: int


class _Examples:
    """Each token but an answer's last, with the state that it was sampled from."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self.states = np.concatenate([answer.states[:-1] for answer in answers])
        self.tokens = np.concatenate([answer.tokens[:-1] for answer in answers])
        self.labels = np.concatenate([_ahead(answer.labels) for answer in answers])
        self.shares = np.concatenate([_ahead(answer.shares) for answer in answers])

    def __len__(self) -> int:
        return len(self.tokens)


def _ahead(rows: NDArray[Any]) -> NDArray[Any]:
    """[positions, heads, labels]: what each head should say. Past the end, nothing."""
    padded = np.pad(rows, ((0, _HEADS), (0, 0)))
    return np.stack([padded[head + 1 : head + len(rows)] for head in range(_HEADS)], axis=1)


def distil(
    dataset: Dataset,
    layer: OutputLayer,
    vocabulary_size: int,
    epochs: int,
    on_progress: Callable[[int, int], None],
) -> Distilled:
    training, held_out = _split(dataset.answers)
    counts = np.bincount(training.tokens, minlength=layer.size)
    tokens = np.argsort(-counts, kind="stable")[:vocabulary_size].astype(np.int32)
    width = layer.width // BLOCK * BLOCK
    embeddings = layer.embeddings(tokens, min(width, _MOST_RANK))
    sample = training.states[:: math.ceil(len(training) / _WHITENING_ROWS)]
    mean, projection = whitening(sample.astype(np.float32), width)

    def inputs(examples: _Examples, rows: NDArray[np.intp]) -> Floats:
        states = (examples.states[rows].astype(np.float32) - mean) @ projection
        return np.hstack([states, embeddings[examples.tokens[rows]]])

    inner = min(2 * width, _MOST_INNER)
    network = Network(
        width + embeddings.shape[1], inner, _HEADS, embeddings[tokens], counts[tokens]
    )
    places = np.full(layer.size, -1, np.int32)
    places[tokens] = np.arange(len(tokens))
    shuffled = np.random.default_rng(0).permutation
    batches = [rows for _ in range(epochs) for rows in _batches(shuffled(len(training)))]
    for step, rows in enumerate(batches):
        labels, done = places[training.labels[rows]], (step + 0.5) / len(batches)
        rate = _PEAK_RATE * min(done / _WARM_UP, 1 - done)
        network.learn(inputs(training, rows), labels, training.shares[rows] * (labels >= 0), rate)
        on_progress(step + 1, len(batches))

    drafted = [
        network.first_guesses(inputs(held_out, rows)) for rows in _batches(np.arange(len(held_out)))
    ]
    tensors: dict[str, NDArray[Any]] = {
        "probes": dataset.probes,
        "inverse": projection.T @ dataset.inverse,
        "state_bias": -mean @ projection,
        "embeddings": embeddings,
        "tokens": tokens,
    }
    hits = int((tokens[np.concatenate(drafted)] == held_out.labels[:, 0, 0]).sum())
    return Distilled(tensors | network.tensors(), hits, len(held_out))


def _split(answers: Sequence[Answer]) -> tuple[_Examples, _Examples]:
    prompts = sorted({answer.prompt for answer in answers})
    if len(prompts) < 2:
        raise TrainingError(
            "The model answered fewer than two prompts, so none can be held out. Give more "
            "prompts, or raise --tokens."
        )
    held = set(prompts[::_HELD_OUT_STRIDE])
    return (
        _Examples([answer for answer in answers if answer.prompt not in held]),
        _Examples([answer for answer in answers if answer.prompt in held]),
    )


def _batches(rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.array_split(rows, math.ceil(len(rows) / _BATCH))
