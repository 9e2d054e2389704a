"""What every dialect shares on the way in: prompts and options become running generations."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec, TypeVar

from starlette.requests import Request

from foredraft.api.http.call import Call
from foredraft.api.services import Services
from foredraft.api.serving import limits
from foredraft.api.serving.fields import GenerationFields
from foredraft.api.serving.reply import Reply
from foredraft.catalog.overrides import override_sampling, override_speculation
from foredraft.chat.prompter import Prompt
from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError
from foredraft.contracts.requests import GenerationRequest, Guidance
from foredraft.workers.generation import Generation, OutputQueue
from foredraft.workers.open_model import OpenModel
from foredraft.workers.process.prompts import FileReplacedError, PromptProcess

P = ParamSpec("P")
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


@dataclass(frozen=True)
class Prompts:
    prompts: Sequence[Prompt]
    # What guidance steers each prompt away from, when the request asks for guidance.
    negatives: Sequence[tuple[int, ...]] = ()


class EngineClient:
    """One HTTP request's way to one model: `open`, make prompts with `run`, then `generate`."""

    def __init__(self, request: Request, model: OpenModel) -> None:
        services = Services.of(request)
        self.model = model
        self.call = Call.of(request.scope)
        self.context_size = services.pool.context_size(model)
        # Its methods block: call them inside `run`.
        self.process = model.prompts
        self._pool, self._tokenizers = services.pool, services.tokenizers

    @staticmethod
    async def open(request: Request, name: str) -> "EngineClient":
        """It reads the model's tokenizer, and loads no weights."""
        return EngineClient(request, await Services.of(request).open_model(request, name))

    @staticmethod
    async def open_to_generate(request: Request, name: str) -> "EngineClient":
        client = await EngineClient.open(request, name)
        if (model := client.model).task != "generate":
            route = "/v1/embeddings" if model.task == "embed" else "/v1/rerank"
            raise InvalidRequestError(f"Model '{model.name}' writes no text. Use {route}.", "model")
        client.check_queue()
        return client

    def check_queue(self, arriving: int = 1) -> None:
        self._pool.check_queue(self.model.name, self.call.caller, arriving)

    async def run(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Waits for blocking work on the request's text, such as a call of `process`."""
        return await self._run(partial(function, *arguments, **named), self.call.body_bytes)

    async def generate(
        self, fields: GenerationFields, options: ReplyOptions, prompts: Prompts
    ) -> Reply:
        """Await it before sending headers: it raises whatever can be known by then."""
        _check_stop(options.stop)
        prepared = await self._run(partial(self._prepare, fields, options, prompts))
        self.check_queue(len(prepared))
        outputs, streamed = OutputQueue(), bool(fields.stream)
        generations = [self.submit(each, outputs, streamed=streamed) for _, each in prepared]
        if self._pool.status(self.model.name).state == "ready":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(generations[-1].answered.wait(), _ANSWER_SECONDS)
        for generation in generations:
            if generation.error is not None:
                raise generation.error
        return Reply(
            self.call, self.model, [prompt for prompt, _ in prepared], generations, outputs
        )

    def submit(
        self, request: GenerationRequest, outputs: OutputQueue, *, streamed: bool
    ) -> Generation:
        """The generation is aborted when the client leaves or the handler ends."""
        call = self.call
        generation = self._pool.generate(
            self.model, request, outputs, call.caller, streamed=streamed, arrived=call.arrived
        )
        call.generations.append(generation)
        if call.client_left:
            call.cancel()
        return generation

    async def _run(self, work: Callable[[], T], text_bytes: int = 0) -> T:
        try:
            return await self._tokenizers.run(work, self.call.caller.name, text_bytes)
        except FileReplacedError as error:
            await self._pool.load(error.model)
            raise

    def _prepare(
        self, fields: GenerationFields, options: ReplyOptions, prompts: Prompts
    ) -> list[tuple[Prompt, GenerationRequest]]:
        size = self.context_size
        shared = _shared_request(self.model, fields, options, self.call)
        shared = _with_texts(shared, options, self.model, self.process, size)
        prepared = []
        for index, prompt in enumerate(prompts.prompts):
            if options.truncate_prompt:
                prompt = _truncated(prompt, options.truncate_prompt, shared.max_tokens, size)
            each = _request_for(prompt, index, shared, size)
            if prompts.negatives and fields.guidance_scale is not None:
                _check_fit(prompts.negatives[index], size, "negative_prompt")
                guidance = Guidance(fields.guidance_scale, prompts.negatives[index])
                each = dataclasses.replace(each, guidance=guidance)
            prepared.append((prompt, each))
        return prepared


def wants_guidance(fields: GenerationFields) -> bool:
    return fields.guidance_scale not in (None, 1)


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
        parent_id=call.id,
        key=call.caller.name,
        prompt=(),
        sampling=override_sampling(recipe.sampling, fields.sampling_overrides()),
        speculation=speculation,
        max_tokens=None if max_tokens == -1 else max_tokens,
        choices=options.choices,
        stop=tuple(filter(None, options.stop)) or recipe.sampling.stop,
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
        cache_salt=call.cache_salt + (f"/{fields.cache_salt}" if fields.cache_salt else ""),
        # A salt may be new in each request, and what is learned under each is kept.
        use_history=fields.use_history in (None, True) and not fields.cache_salt,
        use_learned=fields.use_history == "learned" and not fields.cache_salt,
    )


def _with_texts(
    shared: GenerationRequest,
    options: ReplyOptions,
    model: OpenModel,
    process: PromptProcess,
    size: int,
) -> GenerationRequest:
    """Adds the options that have to be tokenized."""
    bias = {key: value for key, value in options.logit_bias.items() if isinstance(key, int)}
    check_tokens(bias, model, "logit_bias")
    texts = [key for key in options.logit_bias if isinstance(key, str)]
    longest = max(map(len, texts), default=0)
    limits.check(longest, limits.STOP_LENGTH, "characters in one text", "logit_bias")
    for text, tokens in zip(texts, process.encode(texts), strict=True):
        bias = dict.fromkeys(tokens, options.logit_bias[text]) | bias
    predicted = options.prediction[: size * _PREDICTED_CHARACTERS_A_TOKEN]
    prediction = process.encode([predicted])[0][:size] if predicted else ()
    # A word has other tokens after a space than at the start of a line.
    words = [space + word.lstrip() for word in options.bad_words for space in ("", " ")]
    bad_words = tuple(tuple(each) for each in process.encode(words, special=True) if each)
    return dataclasses.replace(
        shared, logit_bias=bias, bad_words=bad_words, prediction=tuple(prediction)
    )


def _truncated(prompt: Prompt, count: int, max_tokens: int | None, size: int) -> Prompt:
    if count == -1:
        count = max(1, size - (max_tokens or 1))
    if len(prompt.tokens) <= count:
        return prompt
    if prompt.images:
        raise InvalidRequestError("A prompt with images cannot be cut.", "truncate_prompt_tokens")
    return dataclasses.replace(
        prompt, tokens=prompt.tokens[-count:], boundaries=(), last_user_end=None, field_starts=()
    )


def _request_for(
    prompt: Prompt, index: int, shared: GenerationRequest, size: int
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
        field_starts=prompt.field_starts,
        hints=prompt.hints,
    )


def _check_fit(tokens: Sequence[int], size: int, param: str) -> None:
    if not tokens:
        raise InvalidRequestError(f"'{param}' is empty.", param)
    if len(tokens) >= size:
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
