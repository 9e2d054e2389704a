"""A model's tokenizer, without its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class InfillTokens:
    """The markers of a fill-in-the-middle prompt. Only some models know the last two."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None = None
    file: int | None = None


class Vocabulary(Protocol):
    @property
    def pieces(self) -> Sequence[bytes]:
        """Each token's bytes, by id. Control tokens are spelled out."""

    @property
    def control_tokens(self) -> Mapping[str, int]:
        """The tokens that only `encode(..., special=True)` produces, by their spelling."""

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a generation."""

    @property
    def bos(self) -> int | None: ...

    @property
    def eos(self) -> int | None: ...

    @property
    def adds_bos(self) -> bool:
        """Whether a prompt should start with `bos`. `encode` never adds it."""

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, text that spells a control token becomes that token."""
