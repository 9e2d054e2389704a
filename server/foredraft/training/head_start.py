"""Trains the learned drafter on a model's answers, so that it knows something from the start."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import numpy as np

from foredraft.llama.heads.output_rows import OutputRows
from foredraft.speculation.drafters.learned.basis import Basis
from foredraft.speculation.drafters.learned.candidates import context_of
from foredraft.speculation.drafters.learned.examples import CONTEXT, NO_PARENT
from foredraft.speculation.drafters.learned.learner import Learner
from foredraft.training.answers import Answer

_Result = TypeVar("_Result")


def train_head_start(
    answers: Sequence[Answer],
    layer: OutputRows,
    epochs: int,
    on_progress: Callable[[int, int], None],
) -> Learner:
    learner = Learner(layer.size, sum(len(answer.tokens) for answer in answers))
    for answer in answers:
        assert answer.probed is not None
        tokens, number = answer.tokens.tolist(), NO_PARENT
        for at in range(1, len(tokens)):
            context = context_of(tokens[max(0, at - CONTEXT) : at])
            labels, probed = answer.labels[at].astype(np.intp), answer.probed[at - 1]
            number = learner.add(context, labels, answer.shares[at], probed, number)
    _finish(learner.train(_finish(Basis.find(layer)), epochs, on_progress))
    return learner


def _finish(work: Generator[None, None, _Result]) -> _Result:
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: _Result = end.value
        return result
