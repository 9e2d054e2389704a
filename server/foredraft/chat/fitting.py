"""Refuses a text that cannot fit the context, without tokenizing all of it."""

from collections.abc import Callable

from foredraft.contracts.errors import ContextOverflowError

# A shorter text is quickly counted whole, and its error then has the exact count.
_ALWAYS_COUNTED = 1 << 17
# Few texts average longer tokens, so hardly any that fits is tokenized twice.
_CHARACTERS_A_TOKEN = 8
_WINDOW = 1 << 14
# A window's edge may cut a word or a control token's spelling, which adds tokens.
_EDGE_TOKENS = 16


class EstimatedOverflowError(ContextOverflowError):
    """The count is that of the prompt's beginning, scaled to its length."""

    def __str__(self) -> str:
        return super().__str__().replace("prompt has", "prompt has about")


def check_length(text: str, encode: Callable[[str], list[int]], context_size: int | None) -> None:
    if context_size is None or len(text) <= max(
        _ALWAYS_COUNTED, _CHARACTERS_A_TOKEN * context_size
    ):
        return
    count = 0
    for windows, end in enumerate(range(_WINDOW, len(text), _WINDOW), 1):
        count += len(encode(text[end - _WINDOW : end]))
        if count - windows * _EDGE_TOKENS >= context_size:
            raise EstimatedOverflowError(count * len(text) // end, context_size)
