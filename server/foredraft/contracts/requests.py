"""What the engine is asked to do, whichever dialect the request came in."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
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
class Image:
    """The model's projector decides how many tokens it takes, and adds the markers around them."""

    # The number of the prompt's tokens that come before it. At least one token must follow.
    position: int
    # A PNG, JPEG, GIF or BMP file.
    data: bytes = field(repr=False)
    # The request field that an error should name.
    param: str = "messages"


@dataclass(frozen=True)
class Reasoning:
    """How the output's reasoning is marked, in text with control tokens spelled out.

    Stop strings apply only outside it, and it is closed for the model once `budget` is spent.
    """

    # Empty where the prompt has already opened the reasoning. Otherwise there is reasoning only
    # if the output begins with this, after any white space.
    start: str
    # Any of these closes it.
    ends: tuple[str, ...]
    # The most tokens that the model may write inside it. None: no limit.
    budget: int | None = None
    # The tokens that are forced when the budget is spent. They must spell one of `ends`.
    closing: tuple[int, ...] = ()


@dataclass(frozen=True)
class GenerationRequest:
    id: str
    prompt: tuple[int, ...]
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    # The recipe's configuration with the request's overrides laid over it. None: the recipe's.
    speculation: SpeculativeConfig | None = None
    # None, or more than fits, means until the context is full.
    max_tokens: int | None = None
    _: KW_ONLY
    choices: int = 1
    # The name of the API key. Slots are shared evenly among keys, and then among their requests.
    key: str = ""
    # The same for all the prompts of one HTTP request. None: it has only this one.
    parent_id: str | None = None
    # In the order of their positions.
    images: tuple[Image, ...] = ()

    stop: tuple[str, ...] = ()
    # Each ends the reply, also inside its reasoning.
    stop_tokens: frozenset[int] = frozenset()
    # Whether the text includes the stop string or stop token that ended it.
    include_stop: bool = False
    # Until it has this many tokens, only `max_tokens` or a grammar ends the reply.
    min_tokens: int = 0
    ignore_eos: bool = False

    # Empty: all.
    allowed_tokens: frozenset[int] = frozenset()
    # Runs of tokens that the output never holds.
    bad_words: tuple[tuple[int, ...], ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: Grammar | None = None
    guidance: Guidance | None = None
    reasoning: Reasoning | None = None

    # None: no logprobs. 0: the sampled token's alone.
    top_logprobs: int | None = None
    # The output's logprobs are those that were sampled from, after processors and truncation.
    processed_logprobs: bool = False
    # Like `top_logprobs`, for the prompt's tokens. The whole prompt is then computed.
    prompt_logprobs: int | None = None
    # Control tokens that are spelled out in the text, for a parser. The others add no text.
    spelled_tokens: frozenset[int] = frozenset()
    # Whether deltas report the prefill's progress.
    return_progress: bool = False

    cache_prompt: bool = True
    # Cached prefixes and earlier outputs are shared only where it is the same.
    cache_salt: str = ""
    # Prompt lengths at which a message ends, ascending. A model that cannot roll back saves its
    # state at some of them, so that a later request can resume there.
    boundaries: tuple[int, ...] = ()
    # The prompt's length at the end of its last user message. Templates that drop earlier
    # reasoning render what follows differently at the next user turn.
    last_user_end: int | None = None
    # Where each of the request's fields starts in the prompt, ascending, with its name.
    field_starts: tuple[tuple[int, str], ...] = ()

    # OpenAI's predicted output.
    prediction: tuple[int, ...] = ()
    # Other text that the answer is likely to hold, such as a tool call's scaffolding.
    hints: tuple[tuple[int, ...], ...] = ()
    # False keeps earlier outputs out of this request's drafts, and its output out of later ones.
    use_history: bool = True
    # Without `use_history`, it still reads what the learned drafter knows, and teaches it nothing.
    use_learned: bool = False


@dataclass(frozen=True)
class IdlePrefillRequest(GenerationRequest):
    """How a conversation's next prompt should start. All but its last token may be computed while
    the engine is idle. No event answers it."""

    # Tells apart the programs that share a cache salt, since some send history back unchanged.
    client: str = ""
