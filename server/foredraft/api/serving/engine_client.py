"""What every dialect shares on the way in: prompts and options become running generations."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request

from foredraft.api.http.call import Call
from foredraft.api.services import Services
from foredraft.api.serving import limits
from foredraft.api.serving.fields import GenerationFields
from foredraft.api.serving.prompts import PlainPrompt, Prompt, Prompts
from foredraft.api.serving.reply import Reply
from foredraft.catalog.overrides import override_sampling, override_speculation
from foredraft.chat.process import FileReplacedError, PromptProcess
from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError
from foredraft.contracts.requests import GenerationRequest, Guidance
from foredraft.workers.generation import Inbox
from foredraft.workers.open_model import OpenModel

T = TypeVar("T")

# The engine answers a new request between two steps. Waiting that long makes its refusal an HTTP
# error; waiting longer would keep headers from a client during a load or another's prefill.
_ANSWER_SECONDS = 1.0
# No answer can use more of a prediction than the context holds, and few tokens are longer.
_PREDICTED_CHARACTERS_A_TOKEN = 8


@dataclass(frozen=True)
class ReplyOptions:
    """What each dialect spells in its own way."""

    # None: the recipe's. -1: no limit.
    max_tokens: int | None = None
    choices: int = 1
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0
    allowed_tokens: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    spells_control_tokens: bool = False
    # How many of a prompt's last tokens to keep. -1: as many as fit.
    truncate_prompt: int | None = None
    # By token, or by a text, each of whose tokens gets the bias.
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    prediction: str = ""
    processed_logprobs: bool = False


async def open_model(request: Request, name: str) -> OpenModel:
    return await Services.of(request).open_model(request, name)


async def in_thread(request: Request, work: Callable[[], T]) -> T:
    services = Services.of(request)
    try:
        return await services.tokenizing.run(work, Call.of(request.scope).body_bytes)
    except FileReplacedError as error:
        await services.pool.load(error.model)
        raise


def wants_guidance(fields: GenerationFields) -> bool:
    return fields.guidance_scale not in (None, 1)


async def start(
    request: Request,
    fields: GenerationFields,
    options: ReplyOptions,
    tokenize: Callable[[OpenModel], Prompts],
) -> Reply:
    """Raises whatever can be known before headers are sent. `tokenize` runs in a thread."""
    services, call = Services.of(request), Call.of(request.scope)
    _check_stop(options.stop)
    model = await open_model(request, fields.model)
    if model.task != "generate":
        route = "/v1/embeddings" if model.task == "embed" else "/v1/rerank"
        raise InvalidRequestError(f"Model '{model.name}' writes no text. Use {route}.", "model")
    services.pool.check_queue(model.name, 1)
    size = context_size(request, model)

    def prepare() -> list[tuple[Prompt, GenerationRequest]]:
        process = services.tokenizing.process(model)
        shared = _shared_request(model, fields, options, call)
        shared = _with_texts(shared, options, model, process, size)
        tokenized = tokenize(model)
        prepared = []
        for index, prompt in enumerate(_with_usable_grammars(tokenized.prompts, process, call)):
            if options.truncate_prompt:
                prompt = _truncated(prompt, options.truncate_prompt, shared.max_tokens, size)
            each = _request_for(prompt, index, shared, size)
            if tokenized.negatives and fields.guidance_scale is not None:
                _check_fit(tokenized.negatives[index], size, "negative_prompt")
                guidance = Guidance(fields.guidance_scale, tokenized.negatives[index])
                each = dataclasses.replace(each, guidance=guidance)
            prepared.append((prompt, each))
        return prepared

    prepared = await in_thread(request, prepare)
    services.pool.check_queue(model.name, len(prepared))
    inbox, streamed = Inbox(), bool(fields.stream)
    for _, each in prepared:
        call.adopt(services.pool.generate(model, each, inbox, call.caller, streamed=streamed))
    generations = call.generations[-len(prepared) :]
    if services.pool.status(model.name).state == "ready":
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(generations[-1].answered.wait(), _ANSWER_SECONDS)
    for generation in generations:
        if generation.error is not None:
            raise generation.error
    counts = services.pool.activity.totals_of(model.name).tool_calls
    return Reply(call.id, model, [prompt for prompt, _ in prepared], generations, inbox, counts)


def context_size(request: Request, model: OpenModel) -> int | None:
    """Until the load settles it, this is the most that it can be."""
    if (info := Services.of(request).pool.status(model.name).info) is not None:
        return info.context_size
    return model.recipe.recipe_options.ctx_size or model.vocabulary.trained_context or None


def _shared_request(
    model: OpenModel, fields: GenerationFields, options: ReplyOptions, call: Call
) -> GenerationRequest:
    recipe = model.recipe
    check_tokens(options.stop_tokens, model, "stop_token_ids")
    check_tokens(options.allowed_tokens, model, "allowed_token_ids")
    spelled = model.vocabulary.control_tokens.values() if options.spells_control_tokens else ()
    max_tokens = recipe.sampling.max_tokens if options.max_tokens is None else options.max_tokens
    if max_tokens is not None and 0 <= max_tokens < options.min_tokens and not fields.ignore_eos:
        message = f"'min_tokens' is {options.min_tokens}, but 'max_tokens' is {max_tokens}."
        raise InvalidRequestError(message, "min_tokens")
    speculation = None
    if fields.speculative_config:
        speculation = override_speculation(recipe.speculative_config, fields.speculative_config)
    return GenerationRequest(
        id=call.id,
        prompt=(),
        sampling=override_sampling(recipe.sampling, fields.sampling_overrides()),
        speculation=speculation,
        max_tokens=None if max_tokens == -1 else max_tokens,
        choices=options.choices,
        stop=tuple(filter(None, options.stop)),
        stop_tokens=frozenset(options.stop_tokens),
        include_stop=options.include_stop,
        min_tokens=options.min_tokens,
        allowed_tokens=frozenset(options.allowed_tokens),
        spelled_tokens=frozenset(spelled),
        ignore_eos=bool(fields.ignore_eos),
        top_logprobs=options.top_logprobs,
        processed_logprobs=options.processed_logprobs,
        cache_prompt=fields.cache_prompt is not False,
        prompt_logprobs=options.prompt_logprobs,
        return_progress=bool(fields.return_progress and fields.stream),
        cache_salt=call.cache_scope + (f"/{fields.cache_salt}" if fields.cache_salt else ""),
        # A salt may be new in each request, and what is learned under each is kept.
        use_history=fields.use_history is not False and not fields.cache_salt,
    )


def _with_texts(
    shared: GenerationRequest,
    options: ReplyOptions,
    model: OpenModel,
    process: PromptProcess,
    size: int | None,
) -> GenerationRequest:
    """Adds the options that have to be tokenized."""
    bias = {key: value for key, value in options.logit_bias.items() if isinstance(key, int)}
    check_tokens(bias, model, "logit_bias")
    texts = [key for key in options.logit_bias if isinstance(key, str)]
    longest = max(map(len, texts), default=0)
    limits.check(longest, limits.STOP_LENGTH, "characters in one text", "logit_bias")
    for text, tokens in zip(texts, process.encode(texts), strict=True):
        bias = dict.fromkeys(tokens, options.logit_bias[text]) | bias
    predicted = options.prediction[: size and size * _PREDICTED_CHARACTERS_A_TOKEN]
    prediction = process.encode([predicted])[0][:size] if predicted else ()
    # A word has other tokens after a space than at the start of a line.
    words = [space + word.lstrip() for word in options.bad_words for space in ("", " ")]
    bad_words = tuple(tuple(each) for each in process.encode(words, special=True) if each)
    return dataclasses.replace(
        shared, logit_bias=bias, bad_words=bad_words, prediction=tuple(prediction)
    )


def _truncated(prompt: Prompt, count: int, max_tokens: int | None, size: int | None) -> Prompt:
    if count == -1:
        count = max(1, size - (max_tokens or 1)) if size else len(prompt.tokens)
    if len(prompt.tokens) <= count:
        return prompt
    if prompt.images:
        raise InvalidRequestError("A prompt with images cannot be cut.", "truncate_prompt_tokens")
    return dataclasses.replace(
        prompt, tokens=prompt.tokens[-count:], boundaries=(), last_user_end=None
    )


def _with_usable_grammars(
    prompts: Sequence[Prompt], process: PromptProcess, call: Call
) -> list[Prompt]:
    """A conversation's grammar is checked with its prompt. A raw prompt's is checked here, once."""
    usable = {}
    for grammar in {each.grammar for each in prompts if isinstance(each, PlainPrompt)}:
        if grammar is not None:
            limits.check(len(grammar.source), limits.SCHEMA_BYTES, "bytes of schema", grammar.param)
            usable[grammar], notes = process.answer(grammar)
            call.notes += notes
    return [
        dataclasses.replace(each, grammar=usable[each.grammar]) if each.grammar in usable else each
        for each in prompts
    ]


def _request_for(
    prompt: Prompt, index: int, shared: GenerationRequest, size: int | None
) -> GenerationRequest:
    _check_fit(prompt.tokens, size, "prompt")
    reasoning = prompt.reasoning
    if reasoning and reasoning.budget is None:
        reasoning = dataclasses.replace(reasoning, budget=shared.sampling.reasoning_budget)
    elif reasoning and reasoning.budget == -1:
        reasoning = dataclasses.replace(reasoning, budget=None)
    return dataclasses.replace(
        shared,
        id=f"{shared.id}-{index}" if index else shared.id,
        prompt=prompt.tokens,
        images=prompt.images,
        stop=(*shared.stop, *prompt.stop),
        grammar=prompt.grammar,
        reasoning=reasoning,
        spelled_tokens=shared.spelled_tokens | prompt.spelled_tokens,
        boundaries=prompt.boundaries,
        last_user_end=prompt.last_user_end,
        hints=prompt.hints,
    )


def _check_fit(tokens: Sequence[int], size: int | None, param: str) -> None:
    if not tokens:
        raise InvalidRequestError(f"'{param}' is empty.", param)
    if size is not None and len(tokens) >= size:
        raise ContextOverflowError(len(tokens), size)


def _check_stop(stop: Sequence[str]) -> None:
    limits.check(len(stop), limits.STOP_STRINGS, "strings", "stop")
    longest = max(map(len, stop), default=0)
    limits.check(longest, limits.STOP_LENGTH, "characters in one string", "stop")


def check_tokens(tokens: Iterable[int], model: OpenModel, param: str) -> None:
    size = model.vocabulary.size
    for token in tokens:
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"'{param}' holds the token {token}, but this model's are 0 to {size - 1}.", param
            )
