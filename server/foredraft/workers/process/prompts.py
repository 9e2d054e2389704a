"""A model's prompt process: its tokenizer and its template, at a safe distance from the server.

llama.cpp's tokenizer can abort or overflow its stack on a text, and Python's work on a large schema
would hold the server's GIL while other replies stream.
"""

import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from foredraft.chat.conversation import Conversation, Image, Message
from foredraft.chat.grammars.answer import usable_answer
from foredraft.chat.images import readable_images
from foredraft.chat.probing.traits import Traits
from foredraft.chat.prompter import Prompt, Prompter, check_length
from foredraft.children.pool import SandboxPool, StoppedError
from foredraft.contracts.errors import ForedraftError, InvalidRequestError, OverloadedError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Task
from foredraft.contracts.requests import Grammar
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.workers.identity import FileIdentity

T = TypeVar("T")

# Processor time for one request's prompt.
PROMPT_SECONDS = 20.0
_PROCESSES = 3


class FileReplacedError(OverloadedError):
    """A new process cannot read the tokenizer that the loaded weights go with."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.model = model

    def __str__(self) -> str:
        return f"The file of model '{self.model}' has been replaced. Send the request again."


@dataclass(frozen=True)
class ChatSupport:
    """What the chat template allows. An engine sees only tokens, and cannot know."""

    # None if the model cannot chat, or its template could not be read yet.
    tool_format: str | None = None
    degraded: tuple[str, ...] = ()


class PromptProcess:
    """Every method blocks. More processes start while one is long busy."""

    def __init__(self, spec: ModelSpec, file: FileIdentity) -> None:
        options, sees = spec.recipe.recipe_options, spec.mmproj_path is not None
        kwargs = json.dumps(options.chat_template_kwargs)
        # Two with the same key give the same prompts.
        self.key = spec.recipe.model_name, file, options.chat_template, kwargs, sees
        self._sandboxes = SandboxPool(_PROCESSES, partial(_open, spec, file))
        self._traits: Traits | None = None
        weakref.finalize(self, self._sandboxes.close)

    @property
    def traits(self) -> Traits:
        """Raises `ModelLoadError` if the template is unusable."""
        self._traits = self._traits or self._run(_Model.traits)
        return self._traits

    def describe(self, task: Task) -> ChatSupport:
        """It starts the process too, which spares the first request the wait."""
        try:
            if task != "generate":
                self.encode([""])
                return ChatSupport()
            return ChatSupport(self.traits.format.name, self.traits.shortcomings)
        except OverloadedError:
            # It passes, and the first request starts the process.
            return ChatSupport()
        except ForedraftError as error:
            return ChatSupport(None, (f"It can serve /v1/completions only: {error}",))

    def prompt(self, conversation: Conversation, context_size: int | None = None) -> Prompt:
        return self._run(_Model.prompt, conversation, context_size)

    def text(self, conversation: Conversation) -> str:
        return self._run(_Model.text, conversation)

    def encode(
        self, texts: Sequence[str], *, special: bool = False, context_size: int | None = None
    ) -> list[list[int]]:
        """A text that is far too long for `context_size` is refused before it is all read."""
        return self._run(_Model.encode, texts, special, context_size) if texts else []

    def images(self, sources: Sequence[str], param: str) -> list[bytes]:
        """A raw prompt's images as files that the projector reads. Raises for a bad one."""
        return self._run(_Model.images, sources, param)

    def answer(self, grammar: Grammar) -> tuple[Grammar, list[str]]:
        """A raw prompt's constraint as the engine needs it, and notes on what was relaxed."""
        return self._run(_Model.answer, grammar)

    def close(self) -> None:
        self._sandboxes.close()

    def _run(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            result: T = self._sandboxes.run(_call, method, *arguments, seconds=PROMPT_SECONDS)
        except StoppedError as error:
            raise InvalidRequestError(f"The prompt could not be prepared: {error}.") from None
        return result


class _Model:
    """The side that runs in the process."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._vocabulary = LlamaVocabulary.open(spec.main_path)

    @cached_property
    def _prompter(self) -> Prompter:
        options = self._spec.recipe.recipe_options
        return Prompter(
            self._vocabulary,
            options.chat_template or self._vocabulary.chat_template,
            options.chat_template_kwargs,
            sees_images=self._spec.mmproj_path is not None,
        )

    def traits(self) -> Traits:
        return self._prompter.traits

    def prompt(self, conversation: Conversation, context_size: int | None) -> Prompt:
        return self._prompter.prompt(conversation, context_size)

    def text(self, conversation: Conversation) -> str:
        return self._prompter.text(conversation)

    def encode(
        self, texts: Sequence[str], special: bool, context_size: int | None
    ) -> list[list[int]]:
        encode = partial(self._vocabulary.encode, special=special)
        for text in texts:
            check_length(text, encode, context_size)
        return [encode(text) for text in texts]

    def images(self, sources: Sequence[str], param: str) -> list[bytes]:
        message = Message("user", images=tuple(Image(source, param) for source in sources))
        _, files = readable_images([message], [], sees=self._spec.mmproj_path is not None)
        return [files[source] for source in sources]

    def answer(self, grammar: Grammar) -> tuple[Grammar, list[str]]:
        notes: list[str] = []
        return usable_answer(grammar, notes), notes


_opened: list[_Model] = []


def _open(spec: ModelSpec, file: FileIdentity) -> None:
    if not file.changed:
        _opened.append(_Model(spec))
    if file.changed:
        raise FileReplacedError(spec.recipe.model_name)


def _call(method: Callable[..., T], *arguments: Any) -> T:
    return method(_opened[0], *arguments)
