"""A model's chat template, rendered in a process whose time, memory and output are bounded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.chat import jinja
from foredraft.children.pool import SHARED, StoppedError
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.vocabulary import Vocabulary

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# A model with no tokens for turns is a base model, and follows a transcript best.
_TRANSCRIPT = (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ': ' + message.content | trim + '\n\n' }}"
    "{% endfor %}Assistant:"
)


class TemplateError(InvalidRequestError):
    """The template refused these messages, or broke on them."""


class TemplateLimitError(InvalidRequestError):
    """The template ran out of time, memory or room for its output."""


@dataclass(frozen=True)
class Template:
    source: str
    # Processor time for one rendering.
    seconds: float = 10.0

    def render(self, variables: Mapping[str, Any]) -> str:
        encoded = json.dumps(dict(variables))
        try:
            outcome, text = SHARED.run(jinja.render, self.source, encoded, seconds=self.seconds)
        except StoppedError as error:
            outcome, text = "limit", str(error)
        match outcome:
            case "text":
                return text
            case "syntax":
                raise ModelLoadError(
                    f"The chat template is not valid Jinja ({text}). "
                    "Set recipe_options.chat_template to one that is."
                )
            case "refused":
                raise TemplateError(f"The model's chat template refused: {text}", "messages")
            case "limit":
                raise TemplateLimitError(f"The model's chat template was stopped: {text}.")
        raise TemplateError(f"The model's chat template failed: {text}", "messages")


def template_source(given: str | None, vocabulary: Vocabulary) -> tuple[str, tuple[str, ...]]:
    """The Jinja source, and the stop strings that it needs."""
    text = (given or "").strip()
    if given and ("{{" in text or "{%" in text):
        return given, ()
    if text.lower() == "chatml" or (not text and "<|im_start|>" in vocabulary.control_tokens):
        return _CHATML, ("<|im_end|>",)
    if not text:
        return _TRANSCRIPT, ("\n\nUser:",)
    raise ModelLoadError(
        f"The chat template {text[:40]!r} is not Jinja. Give the template's text, or 'chatml'."
    )
