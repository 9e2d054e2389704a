"""What the engine is asked to do, whichever dialect the request came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json_schema", "gbnf", "lark"]
    source: str
    # The request field that an error should name.
    param: str
    # Output is free until this text has been written: the reasoning's closing tag.
    starts_after: str | None = None


@dataclass(frozen=True)
class Guidance:
    """Classifier-free guidance: a second sequence continues `negative_prompt`."""

    scale: float
    negative_prompt: tuple[int, ...]


@dataclass(frozen=True)
class GenerationRequest:
    id: str
    prompt: tuple[int, ...]
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    # The recipe's configuration with the request's overrides laid over it. None: the recipe's.
    speculation: SpeculativeConfig | None = None
    # None, or more than fits, means until the context is full.
    max_tokens: int | None = None
    choices: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # None: no logprobs. 0: the drawn token's alone.
    top_logprobs: int | None = None
    grammar: Grammar | None = None
    guidance: Guidance | None = None
    # Control tokens that are spelled out in the text, for a parser. The others add no text.
    spelled_tokens: frozenset[int] = frozenset()
    cache_prompt: bool = True
    # Prompt lengths at which a message ends, ascending. A model that cannot roll back saves its
    # state at some of them, so that a later request can resume there.
    boundaries: tuple[int, ...] = ()
    # OpenAI's predicted output.
    prediction: tuple[int, ...] = ()
    # Other text that the answer is likely to hold, such as a tool call's scaffolding.
    hints: tuple[tuple[int, ...], ...] = ()
    # Cached prefixes and earlier outputs are shared only among requests with the same scope.
    scope: str = ""
    # False keeps earlier outputs out of this request's drafts, and its output out of later ones.
    use_history: bool = True
