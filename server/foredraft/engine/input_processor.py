"""Checks a request and builds its sequences. It touches nothing that a step does."""

from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError
from foredraft.contracts.images import ImageChunk, ImageEncoder
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import RunnerLimits
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.detokenizer import Detokenizer
from foredraft.engine.sequence import Prompt, Sequence, request_error
from foredraft.sampling.constraint import Constraint
from foredraft.sampling.sampler import Sampler
from foredraft.speculation.speculator import Speculator

# What drafters read in an image's place.
_FILLER = 0


class InputProcessor:
    def __init__(
        self,
        context_size: int,
        limits: RunnerLimits,
        vocabulary: Vocabulary,
        speculator: Speculator,
        image_encoder: ImageEncoder | None,
        suppressed_tokens: tuple[int, ...],
    ) -> None:
        self._context_size = context_size
        self._limits = limits
        self._vocabulary = vocabulary
        self._control_tokens = frozenset(vocabulary.control_tokens.values())
        self._speculator = speculator
        self.image_encoder = image_encoder
        self._suppressed_tokens = suppressed_tokens

    def sequences(self, request: GenerationRequest) -> list[Sequence]:
        """One for each choice. Raises a `ForedraftError` if the request can never run."""
        try:
            return self._sequences(request)
        except Exception as error:
            raise request_error(error) from None

    def _sequences(self, request: GenerationRequest) -> list[Sequence]:
        self._check(request)
        prompt = _expand(request, self.image_encoder, self._context_size)
        self._check_images(prompt)
        max_tokens = self._room_for_answer(request, prompt)
        if request.max_tokens is not None:
            max_tokens = min(max_tokens, request.max_tokens)
        vocabulary, suppressed = self._vocabulary, self._suppressed_tokens
        constraint = Constraint(request.grammar, vocabulary) if request.grammar else None
        return [
            Sequence(
                request,
                prompt,
                choice,
                max_tokens,
                Sampler(request, choice, vocabulary, constraint and constraint.copy(), suppressed),
                self._speculator.draft_state(request),
                Detokenizer(request, vocabulary, self._control_tokens),
            )
            for choice in range(request.choices)
        ]

    def _check(self, request: GenerationRequest) -> None:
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
        if request.images and (self._limits.slots < 2 or request.prompt_logprobs is not None):
            raise InvalidRequestError(
                "Images cannot be read with static_shapes, or with the prompt's logprobs.",
                request.images[0].param,
            )

    def _check_images(self, prompt: Prompt) -> None:
        most = self._limits.ubatch_rows or self._limits.batch_rows
        for chunk in prompt.images.values():
            if not chunk.causal and chunk.cells > most:
                raise InvalidRequestError(
                    f"This model reads an image's {chunk.cells} tokens in one pass, which holds "
                    f"{most}. Send a smaller image, or raise ubatch_size in the recipe.",
                    chunk.image.param,
                )

    def _room_for_answer(self, request: GenerationRequest, prompt: Prompt) -> int:
        negative = request.guidance.negative_prompt if request.guidance else ()
        used = len(prompt.tokens) + len(negative)
        room = (self._context_size - used) // (2 if negative else 1)
        if room < 1:
            raise ContextOverflowError(used, self._context_size)
        return room


def _expand(request: GenerationRequest, encoder: ImageEncoder | None, most_cells: int) -> Prompt:
    """It stops reading images once there are more than `most_cells`."""
    if not request.images:
        return Prompt(
            request.prompt, request.boundaries, request.last_user_end, request.field_starts
        )
    if encoder is None:
        raise InvalidRequestError(
            "This model cannot read images. Its recipe names no checkpoints.mmproj.",
            request.images[0].param,
        )
    tokens: list[int] = []
    chunks: dict[int, ImageChunk] = {}
    # Each image's position in the request, and the tokens that it adds.
    growth: list[tuple[int, int]] = []
    taken = 0
    for image in request.images:
        if not taken <= image.position < len(request.prompt):
            raise InvalidRequestError("Text must follow a prompt's last image.", image.param)
        if len(tokens) > most_cells:
            break
        tokens += request.prompt[taken : image.position]
        taken, before = image.position, len(tokens)
        for part in encoder.split(image, request.cache_salt):
            if isinstance(part, ImageChunk):
                chunks[len(tokens)] = part
                tokens += [_FILLER] * part.cells
            else:
                tokens += part
        growth.append((image.position, len(tokens) - before))

    def moved(end: int) -> int:
        return end + sum(added for position, added in growth if position < end)

    return Prompt(
        (*tokens, *request.prompt[taken:]),
        tuple(map(moved, request.boundaries)),
        request.last_user_end and moved(request.last_user_end),
        tuple((moved(start), name) for start, name in request.field_starts),
        chunks,
    )
