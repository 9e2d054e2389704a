"""The template to use when a GGUF has none, or a recipe names one instead of giving it."""

from foredraft.contracts.errors import ModelLoadError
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
