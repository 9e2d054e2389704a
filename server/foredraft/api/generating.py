"""What every dialect shares on the way in: prompts and options become running generations."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request

from foredraft.api import limits
from foredraft.api.call import Call
from foredraft.api.fields import GenerationFields
from foredraft.api.prompts import Prompt, Prompts
from foredraft.api.reply import Reply
from foredraft.api.services import Services
from foredraft.catalog.overrides import override_sampling, override_speculation
from foredraft.contracts.errors import (
    ContextOverflowError,
    InvalidRequestError,
    NotDownloadedError,
    OverloadedError,
)
from foredraft.contracts.requests import GenerationRequest, Guidance
from foredraft.sampling.grammar import check_grammar
from foredraft.workers.generation import Inbox
from foredraft.workers.opening import OpenModel

T = TypeVar("T")

# The engine answers a new request between two steps. Waiting that long makes its refusal an HTTP
# error; waiting longer would keep headers from a client during a load or another's prefill.
_ANSWER_SECONDS = 1.0


@dataclass(frozen=True)
class ReplyOptions:
    """What each dialect spells in its own way."""

    max_tokens: int | None = None
    choices: int = 1
    stop: tuple[str, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    prediction: str = ""


async def open_model(request: Request, name: str) -> OpenModel:
    services = Services.of(request)
    if services.phase == "draining":
        raise OverloadedError("The server is shutting down.")
    try:
        return await services.pool.open(name)
    except NotDownloadedError:
        name = services.pool.canonical(name)
        if services.phase == "starting" and name in services.pool.served:
            raise OverloadedError(f"Model '{name}' is still being downloaded.") from None
        raise


async def in_thread(request: Request, work: Callable[[], T]) -> T:
    return await Services.of(request).tokenizing.run(work, Call.of(request.scope).body_bytes)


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
    services.pool.check_queue(model.name, 1)
    context_size = _context_size(services, model)

    def prepare() -> list[tuple[Prompt, GenerationRequest]]:
        shared = _shared_request(model, fields, options, call)
        tokenized = tokenize(model)
        prepared = []
        for index, prompt in enumerate(tokenized.prompts):
            each = _request_for(prompt, index, shared, context_size)
            if tokenized.negatives and fields.guidance_scale is not None:
                _check_fit(tokenized.negatives[index], context_size, "negative_prompt")
                guidance = Guidance(fields.guidance_scale, tokenized.negatives[index])
                each = dataclasses.replace(each, guidance=guidance)
            prepared.append((prompt, each))
        return prepared

    prepared = await in_thread(request, prepare)
    services.pool.check_queue(model.name, len(prepared))
    inbox = Inbox()
    for _, each in prepared:
        call.adopt(services.pool.generate(model, each, inbox, streamed=bool(fields.stream)))
    generations = call.generations[-len(prepared) :]
    if services.pool.status(model.name).state == "ready":
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(generations[-1].answered.wait(), _ANSWER_SECONDS)
    for generation in generations:
        if generation.error is not None:
            raise generation.error
    return Reply(call.id, model, [prompt for prompt, _ in prepared], generations, inbox)


def _context_size(services: Services, model: OpenModel) -> int | None:
    """Until the load settles it, this is the most that it can be."""
    if (info := services.pool.status(model.name).info) is not None:
        return info.context_size
    return model.recipe.recipe_options.ctx_size or model.vocabulary.trained_context or None


def _shared_request(
    model: OpenModel, fields: GenerationFields, options: ReplyOptions, call: Call
) -> GenerationRequest:
    recipe = model.recipe
    check_tokens(options.logit_bias, model, "logit_bias")
    speculation = None
    if fields.speculative_config:
        speculation = override_speculation(recipe.speculative_config, fields.speculative_config)
    return GenerationRequest(
        id=call.id,
        prompt=(),
        sampling=override_sampling(recipe.sampling, fields.sampling_overrides()),
        speculation=speculation,
        max_tokens=options.max_tokens,
        choices=options.choices,
        stop=tuple(stop for stop in options.stop if stop),
        ignore_eos=bool(fields.ignore_eos),
        logit_bias=options.logit_bias,
        top_logprobs=options.top_logprobs,
        cache_prompt=fields.cache_prompt is not False,
        prediction=tuple(model.vocabulary.encode(options.prediction)),
        scope=call.cache_scope,
        use_history=fields.use_history is not False,
    )


def _request_for(
    prompt: Prompt, index: int, shared: GenerationRequest, context_size: int | None
) -> GenerationRequest:
    _check_fit(prompt.tokens, context_size, "prompt")
    if (grammar := prompt.grammar) is not None:
        limits.check(len(grammar.source), limits.TOOLS_BYTES, "bytes of grammar", grammar.param)
        check_grammar(grammar)
    return dataclasses.replace(
        shared,
        id=f"{shared.id}-{index}" if index else shared.id,
        prompt=prompt.tokens,
        stop=(*shared.stop, *prompt.stop),
        grammar=grammar,
        spelled_tokens=prompt.spelled_tokens,
        boundaries=prompt.boundaries,
        hints=prompt.hints,
        # No answer can use more of a prediction than the context holds.
        prediction=shared.prediction[:context_size],
    )


def _check_fit(tokens: Sequence[int], context_size: int | None, param: str) -> None:
    if not tokens:
        raise InvalidRequestError(f"'{param}' is empty.", param)
    if context_size is not None and len(tokens) >= context_size:
        raise ContextOverflowError(len(tokens), context_size)


def _check_stop(stop: Sequence[str]) -> None:
    limits.check(len(stop), limits.STOP_STRINGS, "strings", "stop")
    longest = max(map(len, stop), default=0)
    limits.check(longest, limits.STOP_LENGTH, "characters in one string", "stop")


def check_tokens(tokens: Sequence[int] | Mapping[int, float], model: OpenModel, param: str) -> None:
    size = model.vocabulary.size
    for token in tokens:
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"'{param}' holds the token {token}, but this model's are 0 to {size - 1}.", param
            )
