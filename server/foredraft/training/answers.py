"""Has the model answer prompts, and notes its hidden state and its likeliest tokens throughout."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.events import Delta, Failed, Finished
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import Logits
from foredraft.engine.engine import Engine
from foredraft.llama.heads.medusa import Floats
from foredraft.llama.heads.output_rows import read_probes
from foredraft.speculation.drafters.learned.basis import probe_tokens

_ANSWER_TOKENS = 320
# Warm enough for varied text that seldom loops, and close to what greedy decoding writes.
_TEMPERATURE, _MIN_P = 0.7, 0.1
# The heads learn from this many of the target's likeliest tokens, within this gap in logits.
_LABELS, _LABEL_GAP, _LABEL_TEMPERATURE = 6, 3.0, 0.5
_LOOP_TOKENS = 12


@dataclass(frozen=True)
class Answer:
    """Row n of each array belongs to the pass from which token n was sampled."""

    prompt: int
    tokens: NDArray[np.int32]
    states: NDArray[np.float16]
    # The target's likeliest tokens, in order, and their shares.
    labels: NDArray[np.int32]
    shares: Floats
    # The logits that the learned drafter takes for the state.
    probed: NDArray[np.float16] | None = None


class LoopWatch:
    """Finds where a text starts to repeat itself. What follows is too easy to count."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.looping = False
        self._seen: set[tuple[int, ...]] = set()

    def add(self, token: int) -> None:
        """Once a run of tokens comes again, `tokens` ends before that run for good."""
        if self.looping:
            return
        self.tokens.append(token)
        run = tuple(self.tokens[-_LOOP_TOKENS:])
        if run in self._seen:
            self.looping = True
            del self.tokens[-_LOOP_TOKENS:]
        self._seen.add(run)


class _Notes:
    def __init__(self, prompt: int, probes: NDArray[np.int32]) -> None:
        self.text = LoopWatch()
        self._prompt = prompt
        self._probes = probes
        self._probed: list[Floats] = []
        self._learned_probed: list[Floats] = []
        self._labels = np.zeros((_ANSWER_TOKENS, _LABELS), np.int32)
        self._gaps = np.full((_ANSWER_TOKENS, _LABELS), -np.inf, np.float32)

    def read(self, row: Logits) -> None:
        peak, position = row.max(), len(self._probed)
        near = np.flatnonzero(row >= peak - _LABEL_GAP)
        near = near[np.argsort(-row[near], kind="stable")[:_LABELS]]
        self._labels[position, : len(near)] = near
        self._gaps[position, : len(near)] = row[near] - peak
        self._probed.append(read_probes(row, self._probes))
        self._learned_probed.append(read_probes(row, probe_tokens(len(row))))

    def answer(self, inverse: Floats) -> Answer:
        count = len(self.text.tokens)
        weights = np.exp(self._gaps[:count] / _LABEL_TEMPERATURE)
        return Answer(
            self._prompt,
            np.array(self.text.tokens, np.int32),
            (np.array(self._probed)[:count] @ inverse.T).astype(np.float16),
            self._labels[:count],
            weights / weights.sum(axis=1, keepdims=True),
            np.array(self._learned_probed, np.float16)[:count],
        )


def generate_answers(
    engine: Engine,
    prompts: Sequence[tuple[int, ...]],
    probes: NDArray[np.int32],
    inverse: Floats,
) -> Iterator[Answer]:
    """Goes round the prompts without end, with a new seed for each answer."""
    running: dict[str, _Notes] = {}
    seeds = itertools.count()
    while True:
        while len(running) < engine.info.parallel:
            seed = next(seeds)
            notes = running[str(seed)] = _Notes(seed % len(prompts), probes)
            engine.submit(_request(seed, prompts[seed % len(prompts)]), notes.read)
        for event in engine.step():
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Finished):
                yield running.pop(event.request_id).answer(inverse)
            elif isinstance(event, Delta):
                text = running[event.request_id].text
                for token in event.tokens:
                    text.add(token.id)
                if text.looping:
                    engine.cancel(event.request_id)


def _request(seed: int, prompt: tuple[int, ...]) -> GenerationRequest:
    return GenerationRequest(
        str(seed),
        prompt,
        SamplingConfig(temperature=_TEMPERATURE, min_p=_MIN_P, seed=seed),
        SpeculativeConfig(spec_type="none"),
        max_tokens=_ANSWER_TOKENS,
    )
