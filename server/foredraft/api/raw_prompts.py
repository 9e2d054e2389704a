"""Prompts that no chat template renders: text, token ids, and fill-in-the-middle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from pydantic import StrictInt
from starlette.requests import Request

from foredraft.api import generating
from foredraft.api.fields import Body, GenerationFields, Items
from foredraft.api.prompts import PlainPrompt, Prompts
from foredraft.api.services import Services
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar
from foredraft.workers.opening import OpenModel

# One prompt. llama-server lets text and token ids alternate in it.
RawPrompt = str | Sequence[int | str]

_SNIPPET_BREAK = "\n\n--- snippet ---\n\n"


class PromptObject(Body):
    prompt_string: str
    multimodal_data: object = None


class TextPart(Body):
    text: str


class PartsObject(Body):
    content: Items[TextPart]


_One = str | Items[StrictInt | str] | PromptObject | PartsObject
# One prompt or several, in any of llama-server's forms.
AnyPrompts = str | PromptObject | PartsObject | Items[StrictInt | _One]


def split_prompts(given: AnyPrompts, param: str) -> list[RawPrompt]:
    """A list is one prompt if it holds a token id, and otherwise a list of prompts."""
    if not isinstance(given, list):
        return [_unwrapped(given, param)]
    if not given:
        raise InvalidRequestError(f"'{param}' is empty.", param)
    if not any(isinstance(item, int) for item in given):
        return [_unwrapped(cast(_One, item), param) for item in given]
    if not all(isinstance(item, int | str) for item in given):
        raise InvalidRequestError(f"'{param}' has token ids beside whole prompts.", param)
    return [cast(RawPrompt, given)]


def _unwrapped(given: _One, param: str) -> RawPrompt:
    if isinstance(given, PartsObject):
        return "".join(part.text for part in given.content)
    if not isinstance(given, PromptObject):
        return given
    if given.multimodal_data:
        message = "'multimodal_data' is not supported. Send images to /v1/chat/completions."
        raise InvalidRequestError(message, param)
    return given.prompt_string


@dataclass(frozen=True)
class Snippet:
    """Part of another file, as context for filling in the middle."""

    filename: str
    text: str


class RawTokenizer:
    """Its methods block: call them inside `generating.in_thread`."""

    def __init__(self, request: Request, model: OpenModel) -> None:
        self._tokenizing = Services.of(request).tokenizing
        self._model = model
        self._vocabulary = model.vocabulary

    def encode(self, raw: RawPrompt, param: str, *, special: bool = False) -> list[int]:
        """Adds nothing around it. With `special`, text may spell control tokens."""
        if isinstance(raw, str):
            return self._vocabulary.encode(raw, special=special)
        generating.check_tokens([item for item in raw if isinstance(item, int)], self._model, param)
        tokens: list[int] = []
        for item in raw:
            tokens += self.encode(item, param, special=special) if isinstance(item, str) else [item]
        return tokens

    def prompt(self, raw: RawPrompt, param: str = "prompt") -> tuple[int, ...]:
        """One that starts with text gets the model's start token, unless it spells that itself."""
        tokens = tuple(self.encode(raw, param, special=True))
        opening = self._vocabulary.opening
        if starts_with_text(raw) and tokens[: len(opening)] != opening:
            return opening + tokens
        return tokens

    def between(self, prefix: RawPrompt, suffix: str) -> tuple[int, ...]:
        """The prompt for a request's `prompt` and `suffix`, whose text stays text."""
        return self.infill(self.encode(prefix, "prompt"), self.encode(suffix, "suffix"), "suffix")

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
            if markers.repository is not None:
                context += [markers.repository, *self.encode("myproject\n", param)]
            context += [token for snippet in snippets for token in snippet]
            if markers.file is not None:
                context += [markers.file, *self.encode("filename\n", param)]
        middle = (markers.prefix, *prefix, markers.suffix, *suffix, markers.middle)
        return (*self._vocabulary.opening, *context, *middle)

    def snippet(self, snippet: Snippet, param: str) -> list[int]:
        markers, text = self._vocabulary.infill_tokens, self.encode(snippet.text, param)
        if markers is None or markers.file is None:
            return [*self.encode(_SNIPPET_BREAK, param), *text]
        return [markers.file, *self.encode(f"{snippet.filename}\n", param), *text]


def plain_prompts(
    tokenizer: RawTokenizer,
    fields: GenerationFields,
    tokenized: Sequence[tuple[int, ...]],
    grammar: Grammar | None,
) -> Prompts:
    prompts = [PlainPrompt(tokens, grammar) for tokens in tokenized]
    if not generating.wants_guidance(fields):
        return Prompts(prompts)
    if fields.negative_prompt:
        negative = tokenizer.prompt(fields.negative_prompt, "negative_prompt")
        return Prompts(prompts, [negative] * len(prompts))
    # With nothing to steer away from, the second sequence has as little context as it can.
    return Prompts(prompts, [tokens[-1:] for tokens in tokenized])


def starts_with_text(raw: RawPrompt) -> bool:
    return isinstance(raw, str) or (bool(raw) and isinstance(raw[0], str))
