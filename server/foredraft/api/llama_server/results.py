"""A reply as llama-server's results: partial ones as it is written, and a last for each choice."""

import contextlib
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from foredraft.api.llama_server.request import NativeFields
from foredraft.api.openai.logprobs import LogprobsFormatter
from foredraft.api.serving.fields import Json, ignored_settings
from foredraft.api.serving.figures import figures, prompt_progress
from foredraft.api.serving.reply import Reply, ReplyStep
from foredraft.contracts.events import Token
from foredraft.contracts.recipe import DEFAULT_SAMPLERS, SamplingConfig
from foredraft.workers.generation import Generation


class LineLimits:
    """Follows one choice's text, and ends it after a line break. No limit applies to line one."""

    def __init__(
        self, indent: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.reached = False
        self._indent = indent
        self._seconds = seconds
        self._clock = clock
        self._began: float | None = None
        # The line's white space, held back while nothing else is known of it. None in mid-line.
        self._margin: str | None = None

    def feed(self, text: str) -> str:
        """The part that may be sent now."""
        if self._indent <= 0 and self._seconds <= 0:
            return text
        now = self._clock()
        self._began = now if self._began is None else self._began
        late = 0 < self._seconds < now - self._began
        passed = ""
        for character in text:
            if self.reached:
                break
            if self._margin is not None and character in " \t":
                self._margin += character
                continue
            blank = character in "\r\n"
            if self._margin is not None and not blank and len(self._margin) < self._indent:
                self._margin, self.reached = None, True
                break
            passed += (self._margin or "") + character
            self._margin = "" if character == "\n" else None
            self.reached = late and character == "\n"
        return passed

    def finish(self) -> str:
        margin, self._margin = self._margin, None
        return margin or ""


@dataclass
class _Choice:
    limits: LineLimits
    text: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    # Empty until the choice has ended.
    stop_type: str = ""
    stopping_word: str = ""


def sampling_params(sampling: SamplingConfig, max_tokens: int | None) -> Json:
    """In llama-server's names. A watermark's keys are a secret, so they stay out."""
    values = sampling.model_dump(exclude={"watermark", "processors", "max_tokens"})
    limit = -1 if max_tokens is None else max_tokens
    seed = -1 if sampling.seed is None else sampling.seed
    samplers = DEFAULT_SAMPLERS if sampling.samplers is None else sampling.samplers
    return values | {"n_predict": limit, "max_tokens": limit, "seed": seed, "samplers": samplers}


class Results:
    """`generations` has one for each prompt. `truncated` says that context was left out."""

    def __init__(
        self, reply: Reply, body: NativeFields, generations: Sequence[Generation], truncated: bool
    ) -> None:
        self._reply = reply
        self._body = body
        self._generations = generations
        self._truncated = truncated
        self._formatter = LogprobsFormatter(reply.pieces)
        seconds = (body.t_max_predict_ms or 0) / 1000
        self._choices = [
            _Choice(LineLimits(body.n_indent or 0, seconds)) for _ in range(reply.choices)
        ]

    async def whole(self) -> Json | Iterator[Json]:
        async with contextlib.aclosing(self._partial_results()) as results:
            async for _ in results:
                pass
        lasts = map(self._last, range(len(self._choices)))
        return next(lasts) if len(self._choices) == 1 else lasts

    async def stream(self) -> AsyncGenerator[Json, None]:
        async with contextlib.aclosing(self._partial_results()) as results:
            async for result in results:
                yield result
        for index in range(len(self._choices)):
            yield self._last(index)

    async def _partial_results(self) -> AsyncGenerator[Json, None]:
        async for step in self._reply:
            if not self._choices[step.choice].stop_type:
                for result in self._take(step):
                    yield result
            if all(choice.stop_type for choice in self._choices):
                break
        # The engine knows nothing of the limits on lines, and reports its counts when cancelled.
        await self._reply.abort()

    def _take(self, step: ReplyStep) -> list[Json]:
        if step.progress is not None:
            progress = {"prompt_progress": prompt_progress(step.progress)}
            return [self._partial(step.choice, "", ()) | progress]
        choice = self._choices[step.choice]
        text = choice.limits.feed(step.content)
        if choice.limits.reached:
            choice.stop_type = "limit"
        elif step.finish:
            text += choice.limits.finish()
            choice.stop_type = (
                "limit" if step.finish == "length" else "word" if step.stop else "eos"
            )
            choice.stopping_word = step.stop or ""
        choice.text.append(text)
        # With probabilities, clients expect one token in a result.
        early = step.tokens[:-1] if self._body.n_probs else ()
        results = [self._partial(step.choice, "", [token]) for token in early]
        if text or step.tokens:
            results.append(self._partial(step.choice, text, step.tokens[len(early) :]))
        return results

    def _partial(self, index: int, text: str, tokens: Sequence[Token]) -> Json:
        written = self._choices[index].tokens
        written += tokens
        result = {
            "index": index,
            "content": text,
            "tokens": [token.id for token in tokens],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": len(written),
            "tokens_evaluated": len(self._reply.prompts[index].tokens),
        }
        return result | (self._probabilities(tokens) if self._body.stream else {})

    def _last(self, index: int) -> Json:
        body, choice = self._body, self._choices[index]
        generation = self._generations[index // (body.n or 1)]
        request, summary = generation.request, generation.summary
        assert summary is not None
        text = "".join(choice.text)
        tokens = [] if body.stream else choice.tokens
        prompt = b"".join([self._reply.pieces[token] for token in request.prompt])
        banned = sorted(self._reply.end_tokens) if request.ignore_eos else ()
        biases = {**request.logit_bias, **dict.fromkeys(banned, -math.inf)}
        settings = sampling_params(request.sampling, request.max_tokens) | {
            "stop": request.stop,
            # JSON has no infinity, so a forbidden token's bias is null.
            "logit_bias": [
                {"token": token, "bias": bias if math.isfinite(bias) else None}
                for token, bias in biases.items()
            ],
            "ignore_eos": request.ignore_eos,
            "stream": bool(body.stream),
            "n_probs": body.n_probs or 0,
            "post_sampling_probs": bool(body.post_sampling_probs),
        }
        result = {
            "index": index,
            "content": "" if body.stream else text,
            "tokens": [token.id for token in tokens] if body.return_tokens else [],
            "id_slot": -1,
            "stop": True,
            "model": self._reply.model,
            "tokens_predicted": len(choice.tokens) + (choice.stop_type == "eos"),
            "tokens_evaluated": len(request.prompt),
            "generation_settings": settings,
            "prompt": prompt.decode(errors="replace"),
            "has_new_line": "\n" in text,
            "truncated": self._truncated,
            "stop_type": choice.stop_type,
            "stopping_word": choice.stopping_word,
            "tokens_cached": len(request.prompt) + len(choice.tokens),
            **figures(summary),
            **self._probabilities(tokens),
        }
        if ignored := ignored_settings(body.model_extra):
            result["ignored"] = ignored
        return _selected(result, body.response_fields) if body.response_fields else result

    def _probabilities(self, tokens: Sequence[Token]) -> Json:
        if not (self._body.n_probs and tokens):
            return {}
        return {"completion_probabilities": map(self._token_probabilities, tokens)}

    def _token_probabilities(self, token: Token) -> Json:
        assert token.logprobs is not None
        rivals = [self._probability(*rival) for rival in token.logprobs.top]
        name = "top_probs" if self._body.post_sampling_probs else "top_logprobs"
        return self._probability(token.id, token.logprobs.chosen) | {name: rivals}

    def _probability(self, token: int, logprob: float) -> Json:
        entry = {"id": token, **self._formatter.entry(token, logprob)}
        if self._body.post_sampling_probs:
            entry["prob"] = math.exp(entry.pop("logprob"))
        return entry


def _selected(result: Json, paths: Sequence[str]) -> Json:
    selected = {}
    for path in paths:
        value = result
        with contextlib.suppress(KeyError, TypeError):
            for key in path.split("/"):
                value = value[key]
            selected[path] = value
    return selected
