"""Prompts that no chat template renders: text, token ids, and fill-in-the-middle."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import cast

from pydantic import Field, StrictInt

from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import EngineClient, Prompts, check_tokens, wants_guidance
from foredraft.api.serving.fields import Body, GenerationFields, Items, TextPart
from foredraft.chat.prompter import Prompt
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar, Image

# One prompt. llama-server lets text and token ids alternate in it.
RawPrompt = str | Sequence[int | str]

# Text is cut by this before it is tokenized, where the caller would cut the tokens anyway.
MOST_CHARACTERS_A_TOKEN = 32

# Where an image stands in a raw prompt.
MEDIA_MARKER = "<__media__>"

_SNIPPET_BREAK = "\n\n--- snippet ---\n\n"


class PromptObject(Body):
    prompt_string: str
    multimodal_data: str | Items[str] | None = None


class PartsObject(Body):
    content: Items[TextPart]


_One = str | Items[StrictInt | str] | PromptObject | PartsObject
# One prompt or several, in any of llama-server's forms.
AnyPrompts = str | PromptObject | PartsObject | Items[StrictInt | _One]


def split_prompts(given: AnyPrompts, param: str, *, takes_images: bool = False) -> list[RawPrompt]:
    """A list is one prompt if it holds a token id, and otherwise a list of prompts."""
    if not isinstance(given, list):
        return [_unwrapped(given, param, takes_images)]
    if not given:
        raise InvalidRequestError(f"'{param}' is empty.", param)
    if not any(isinstance(item, int) for item in given):
        return [_unwrapped(cast(_One, item), param, takes_images) for item in given]
    if not all(isinstance(item, int | str) for item in given):
        raise InvalidRequestError(f"'{param}' has token ids beside whole prompts.", param)
    return [cast(RawPrompt, given)]


def _unwrapped(given: _One, param: str, takes_images: bool) -> RawPrompt:
    if isinstance(given, PartsObject):
        return "".join(part.text for part in given.content)
    if not isinstance(given, PromptObject):
        return given
    if given.multimodal_data and not takes_images:
        message = "This route reads no images. Only /completion takes 'multimodal_data'."
        raise InvalidRequestError(message, param)
    return given.prompt_string


class Snippet(Body):
    """Part of another file, as context for filling in the middle."""

    filename: str = Field("tmp", max_length=4096)
    text: str


class RawTokenizer:
    """Its methods block: call them inside the client's `run`."""

    def __init__(self, client: EngineClient) -> None:
        self._process = client.process
        self._notes = client.call.notes
        self._model = client.model
        self._vocabulary = client.model.vocabulary
        self.context_size = client.context_size

    def encode(
        self, raws: Sequence[RawPrompt], param: str, *, special: bool = False, fit: bool = True
    ) -> list[list[int]]:
        """Adds nothing around them. With `special`, text may spell control tokens.

        With `fit`, a text far beyond the context is refused unread. Each call is a round trip.
        """
        listed = [[raw] if isinstance(raw, str) else raw for raw in raws]
        items = [item for each in listed for item in each]
        check_tokens([i for i in items if isinstance(i, int)], self._model, param)
        texts = [item for item in items if isinstance(item, str)]
        size = self.context_size if fit else None
        encoded = iter(self._process.encode(texts, special=special, context_size=size))
        return [
            [
                token
                for item in each
                for token in (next(encoded) if isinstance(item, str) else [item])
            ]
            for each in listed
        ]

    def prompts(self, raws: Sequence[RawPrompt], param: str = "prompt") -> list[tuple[int, ...]]:
        """One that starts with text gets the model's start token, unless it spells that itself."""
        opening = self._vocabulary.opening
        encoded = map(tuple, self.encode(raws, param, special=True))
        return [
            opening + tokens
            if starts_with_text(raw) and tokens[: len(opening)] != opening
            else tokens
            for raw, tokens in zip(raws, encoded, strict=True)
        ]

    def with_images(self, text: str, sources: Sequence[str]) -> Prompt:
        """Each image takes the place of one `MEDIA_MARKER`."""
        if (markers := text.count(MEDIA_MARKER)) != len(sources):
            raise InvalidRequestError(
                f"The prompt has {markers} of the marker {MEDIA_MARKER}, and 'multimodal_data' "
                f"has {len(sources)} images. They must be as many.",
                "prompt",
            )
        files = self._process.images(sources, "prompt")
        first, *others = text.split(MEDIA_MARKER)
        pieces = [*self.prompts([first]), *self.encode(others, "prompt", special=True)]
        if not pieces[-1]:
            raise InvalidRequestError("Some text must follow the prompt's last image.", "prompt")
        positions = accumulate(map(len, pieces))
        images = tuple(
            Image(at, file, "prompt") for at, file in zip(positions, files, strict=False)
        )
        return Prompt(tuple(chain.from_iterable(pieces)), images)

    def between(self, prefixes: Sequence[RawPrompt], suffix: str) -> list[tuple[int, ...]]:
        """The prompts for a request's `prompt` and `suffix`, whose text stays text."""
        *before, after = self.encode([*prefixes, suffix], "prompt")
        return [self.infill(each, after, "suffix") for each in before]

    def infill(
        self,
        prefix: Sequence[int],
        suffix: Sequence[int],
        param: str,
        snippets: Sequence[Sequence[int]] | None = None,
    ) -> tuple[int, ...]:
        """With `snippets`, even none, it has the repository's layout that llama-server writes."""
        markers = self._vocabulary.infill_tokens
        if markers is None:
            raise InvalidRequestError(
                f"Model '{self._model.name}' has no fill-in-the-middle tokens, so it cannot take "
                f"'{param}'. Use a model that was trained for it, such as Qwen2.5-Coder.",
                param,
            )
        context: list[int] = []
        if snippets is not None:
            repository, file = self.encode(["myproject\n", "filename\n"], param)
            context += [] if markers.repository is None else [markers.repository, *repository]
            context += [token for snippet in snippets for token in snippet]
            context += [] if markers.file is None else [markers.file, *file]
        middle = (markers.prefix, *prefix, markers.suffix, *suffix, markers.middle)
        return (*self._vocabulary.opening, *context, *middle)

    def last_snippets(self, snippets: Sequence[Snippet], room: int) -> list[list[int]]:
        """As many of the last ones as fit in `room` tokens."""
        markers = self._vocabulary.infill_tokens
        file = markers.file if markers else None
        lengths = accumulate(len(each.filename) + len(each.text) for each in reversed(snippets))
        count = sum(length <= room * MOST_CHARACTERS_A_TOKEN for length in lengths)
        raws: list[RawPrompt] = [
            [_SNIPPET_BREAK, each.text] if file is None else [file, f"{each.filename}\n", each.text]
            for each in snippets[len(snippets) - count :]
        ]
        encoded = self.encode(raws, "input_extra", fit=False)
        count = sum(length <= room for length in accumulate(map(len, reversed(encoded))))
        return encoded[len(encoded) - count :]

    def to_generate(
        self,
        fields: GenerationFields,
        tokenized: Sequence[tuple[int, ...] | Prompt],
        grammar: Grammar | None,
    ) -> Prompts:
        """With the request's grammar, checked once for all of them, and its guidance."""
        if grammar:
            limits.check(len(grammar.source), limits.SCHEMA_BYTES, "bytes of schema", grammar.param)
            grammar, notes = self._process.answer(grammar)
            self._notes += notes
        given = (Prompt(each) if isinstance(each, tuple) else each for each in tokenized)
        prompts = [replace(each, grammar=grammar) for each in given]
        if not wants_guidance(fields):
            return Prompts(prompts)
        if fields.negative_prompt:
            negative = self.prompts([fields.negative_prompt], "negative_prompt")
            return Prompts(prompts, negative * len(prompts))
        # With nothing to steer away from, the second sequence has as little context as it can.
        return Prompts(prompts, [each.tokens[-1:] for each in prompts])


def starts_with_text(raw: RawPrompt) -> bool:
    return isinstance(raw, str) or (bool(raw) and isinstance(raw[0], str))
