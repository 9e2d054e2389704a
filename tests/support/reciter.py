"""The real engine on a scripted model that answers each request as it is told to."""

from itertools import count

from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from tests.support.scripted_model import (
    ByteVocabulary,
    ScriptedRunner,
    generate,
    reciter,
    scripted_engine,
)

# Tokens from 257 up are distinct words.
WORDS = [f"w{number} ".encode() for number in range(400)]


class Reciter:
    def __init__(self, limits=None, **engine_options):
        self.vocabulary = ByteVocabulary(WORDS)
        limits = {"cells": 4096, "batch_rows": 512} | (limits or {})
        self.runner = ScriptedRunner(None, **limits)
        self.engine = scripted_engine(self.runner, self.vocabulary, **engine_options)
        self._ids = count()

    def request(self, prompt, answer, **fields):
        self.runner.logits = reciter(len(prompt), answer, len(self.vocabulary.pieces))
        greedy = SamplingConfig(temperature=0)
        return GenerationRequest(str(next(self._ids)), tuple(prompt), greedy, **fields)

    def answer(self, prompt, answer, **fields):
        outcome = generate(self.engine, self.request(prompt, answer, **fields))
        assert outcome.ids == list(answer)
        return outcome
