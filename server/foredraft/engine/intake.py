"""Checks a request and builds its sequences. It touches nothing that a step does."""

from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import RunnerLimits
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.detokenizer import Detokenizer
from foredraft.engine.sequence import Sequence
from foredraft.sampling.constraint import Constraint
from foredraft.sampling.sampler import Sampler
from foredraft.speculation.speculator import Speculator


class Intake:
    def __init__(
        self,
        context_size: int,
        limits: RunnerLimits,
        vocabulary: Vocabulary,
        speculator: Speculator,
    ) -> None:
        self._context_size = context_size
        self._limits = limits
        self._vocabulary = vocabulary
        self._control_tokens = frozenset(vocabulary.control_tokens.values())
        self._speculator = speculator

    @staticmethod
    def is_slow(request: GenerationRequest) -> bool:
        return request.grammar is not None

    def sequences(self, request: GenerationRequest) -> list[Sequence]:
        """One for each choice. Raises a `ForedraftError` if the request can never run."""
        max_tokens = self._room_for_answer(request)
        if request.max_tokens is not None:
            max_tokens = min(max_tokens, request.max_tokens)
        vocabulary = self._vocabulary
        constraint = Constraint(request.grammar, vocabulary) if request.grammar else None
        return [
            Sequence(
                request,
                choice,
                max_tokens,
                Sampler(request, choice, vocabulary, constraint and constraint.copy()),
                self._speculator.draft_state(request),
                Detokenizer(request, vocabulary, self._control_tokens),
            )
            for choice in range(request.choices)
        ]

    def _room_for_answer(self, request: GenerationRequest) -> int:
        prompts = {"prompt": request.prompt}
        if request.guidance:
            if self._limits.slots < 2:
                raise InvalidRequestError(
                    "Guidance needs two sequences, and static_shapes runs one.", "guidance_scale"
                )
            prompts["negative_prompt"] = request.guidance.negative_prompt
        size = len(self._vocabulary.pieces)
        for name, tokens in prompts.items():
            if not tokens:
                raise InvalidRequestError(f"The {name} is empty.", name)
            if min(tokens) < 0 or max(tokens) >= size:
                raise InvalidRequestError(
                    f"The {name} holds a token id outside 0 to {size - 1}.", name
                )
        used = sum(len(tokens) for tokens in prompts.values())
        room = (self._context_size - used) // len(prompts)
        if room < 1:
            raise ContextOverflowError(used, self._context_size)
        return room
