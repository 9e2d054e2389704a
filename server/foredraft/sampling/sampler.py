"""Turns the target's rows into one choice's tokens."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.errors import InvalidRequestError, ModelFailedError
from foredraft.contracts.events import Logprobs
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import spread
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.sampling.chain import SamplerChain, uses_chain
from foredraft.sampling.constraint import Constraint
from foredraft.sampling.dry import Dry
from foredraft.sampling.mirostat import Mirostat
from foredraft.sampling.noise import NoiseSource, key_of
from foredraft.sampling.plugins import Plugin, ProcessorContext
from foredraft.sampling.processors import (
    AllowedTokens,
    BadWords,
    LogitBias,
    LogitsProcessor,
    OccurrencePenalty,
    Previewing,
    RepeatPenalty,
    guide,
)
from foredraft.sampling.reasoning import ReasoningBudget
from foredraft.sampling.rows import COLDEST, HOTTEST, LOWEST, Row, logprobs_of, weights_of
from foredraft.sampling.truncation import Candidates
from foredraft.sampling.watermark import CONTESTANTS, Watermark

# Tokens that tie with the last of top_k stay too, so there must be candidates to spare.
_TIES = 16
# Tokens this far below the peak, in units of the temperature, add nothing to a draft's confidence.
_NEGLIGIBLE = 16


@dataclass(frozen=True)
class Sample:
    token: int
    logprobs: Logprobs | None = None


class Sampler:
    """Only `sample` changes state, so the output cannot depend on what was drafted."""

    def __init__(
        self,
        request: GenerationRequest,
        choice: int,
        vocabulary: Vocabulary,
        constraint: Constraint | None = None,
        suppressed: Sequence[int] = (),
    ) -> None:
        """`constraint` is the request's grammar, where that has been compiled already."""
        config = request.sampling
        if request.guidance and not math.isfinite(request.guidance.scale):
            raise InvalidRequestError("guidance_scale must be a finite number.", "guidance_scale")
        self._request = request
        self._size = len(vocabulary.pieces)
        self._seed = secrets.randbits(64) if config.seed is None else config.seed
        self._noise = NoiseSource(self._seed, choice, self._size)
        self._choice = choice
        self._position = 0
        ignored = vocabulary.end_tokens - request.stop_tokens if request.ignore_eos else ()
        self._ignored_ends = sorted(ignored)
        self._early_ends = sorted(vocabulary.end_tokens | request.stop_tokens)
        self._scratch = np.empty(self._size, dtype=np.float32)

        self._previewing = _biases(request, suppressed, self._size)
        penalties = _penalties(request, self._size)
        dry: list[LogitsProcessor] = []
        if config.dry_multiplier and config.dry_penalty_last_n:
            dry.append(Dry(config, request.prompt, vocabulary.pieces))
        self._chain: SamplerChain | None = None
        if uses_chain(config) and config.samplers is not None:
            self._chain = SamplerChain(config, vocabulary, {"penalties": penalties, "dry": dry})
            penalties, dry = [], []
        elif uses_chain(config):
            self._chain = SamplerChain(config, vocabulary, {})
        self._greedy = self._chain.greedy if self._chain else config.temperature < COLDEST
        self._temperature = min(config.temperature, HOTTEST)
        if self._temperature < COLDEST:
            self._temperature = 1.0
        self._previewing += penalties
        self._processors: list[LogitsProcessor] = [*self._previewing, *dry]
        for plugin in config.processors:
            seed = int(key_of(self._seed, choice))
            context = ProcessorContext(request.prompt, vocabulary, plugin.options, seed)
            self._processors.append(Plugin(plugin.name, context))
        if request.reasoning and request.reasoning.budget is not None:
            budget = request.reasoning.budget
            self._processors.append(ReasoningBudget(request.reasoning, budget, vocabulary.pieces))
        # The grammar comes last, so that no processor can bring back a token that it forbids.
        if request.grammar and not constraint:
            constraint = Constraint(request.grammar, vocabulary)
        self._constraint = constraint
        if self._constraint:
            self._previewing.append(self._constraint)
            self._processors.append(self._constraint)
        steered = config.mirostat and not self._greedy
        self._mirostat = Mirostat(config, self._temperature) if steered else None
        self._watermark = Watermark(config.watermark) if config.watermark else None
        # Whether nothing changes the row, or reads more of it than temperature and truncation do.
        shaped = self._processors or self._mirostat or self._watermark or request.guidance
        self._plain = not shaped and request.top_logprobs is None

    def prepare(self) -> None:
        """Does what the next sample needs no row for."""
        if not self._greedy:
            self._noise.at(self._position)

    def sample(self, logits: Row, negative_logits: Row | None = None) -> Sample:
        """Samples the next token and commits it. The rows are left as they are."""
        logits = logits[: self._size]
        if self._greedy and self._plain and not self._chain:
            top = int(logits.argmax())
            if top not in self._banned() and logits[top] > -np.inf:
                self._position += 1
                return Sample(top)
        return self._sample(logits, negative_logits)

    @np.errstate(all="ignore")
    def _sample(self, logits: Row, negative_logits: Row | None) -> Sample:
        row = self._processed(logits, negative_logits)
        top = int(row.argmax())
        if not row[top] > -np.inf:
            raise self._no_token(logits, row)
        floor = LOWEST
        if self._mirostat and row[top] < np.inf:
            floor = self._mirostat.floor(row, float(row[top]))
        elif self._chain and row[top] < np.inf:
            row = self._chain.apply(row, self._coin(0))
            top = int(row.argmax())
        token = self._pick(row, top, (), floor)

        for listener in (*self._processors, self._chain, self._mirostat, self._watermark):
            if listener:
                listener.commit(token)
        self._position += 1

        if self._request.top_logprobs is None:
            return Sample(token)
        alternatives = self._request.top_logprobs
        if self._request.processed_logprobs:
            if self._greedy or row[top] == np.inf:
                return Sample(token, Logprobs(0.0, ((token, 0.0),)[:alternatives]))
            # The watermark's tournament is left out, since it would give its keys away.
            return Sample(token, self._candidates(row, top, floor).logprobs(token, alternatives))
        return Sample(token, logprobs_of(logits, token, alternatives))

    def needs_only(self, candidates: int) -> bool:
        """Whether a row's highest logits, this many, lead to the same token as the whole row."""
        kept = 1 if self._greedy else self._request.sampling.top_k
        if self._chain:
            kept = self._chain.reads
        banned = self._early_ends if self._request.min_tokens else self._ignored_ends
        return self._plain and 0 < kept <= candidates - len(banned) - _TIES

    def sample_candidates(self, logits: Row, tokens: NDArray[np.int32]) -> Sample:
        """`sample`, from the logits of these tokens alone."""
        if self._greedy and not self._chain:
            values = logits.tolist()
            peak = max(values)
            token = int(tokens[values.index(peak)])
            is_clear = values.count(peak) == 1 and math.isfinite(sum(values))
            if is_clear and token not in self._banned():
                self._position += 1
                return Sample(token)
        return self.sample(spread(logits, tokens, self._size))

    @np.errstate(all="ignore")
    def sample_draft(self, logits: Row, ahead: Sequence[int]) -> tuple[int, float]:
        """The likely sample after the uncommitted tokens `ahead`, judged from a draft model's row,
        and the draft's probability of it."""
        row = logits[: self._size]
        if self._previewing or self._banned(len(ahead)) or len(row) < self._size:
            row = self._copied(row)
            for processor in self._previewing:
                processor.preview(row, ahead)
            self._ban_end_tokens(row, len(ahead))
        top = int(row.argmax())
        peak = float(row[top])
        if not math.isfinite(peak):
            return top, 0.0
        if self._chain:
            shaped = self._chain.apply(row, self._coin(len(ahead)), drafting=True)
            token = self._pick(shaped, int(shaped.argmax()), ahead)
        else:
            token = self._pick(row, top, ahead)
        likely = row[row >= min(peak - _NEGLIGIBLE * self._temperature, row[token])]
        total = float(weights_of(likely, peak, self._temperature).sum())
        return token, min(1.0, math.exp((row[token] - peak) / self._temperature) / total)

    @property
    def is_greedy(self) -> bool:
        return self._greedy

    def noise_of(self, tokens: NDArray[np.intp], ahead: int) -> NDArray[np.float64] | float:
        """How far the sample after `ahead` uncommitted tokens leans to each of these, in logits."""
        if self._greedy:
            return 0.0
        noise = self._noise.at(self._position + ahead).of(tokens)
        return (noise - np.euler_gamma) * min(self._temperature, 1.0)

    def forced(self) -> list[int]:
        """The tokens that the grammar forces next."""
        return self._constraint.forced() if self._constraint else []

    def permitted(self, draft: Sequence[int]) -> int:
        """How many leading tokens of the draft the grammar allows."""
        return self._constraint.permitted(draft) if self._constraint else len(draft)

    def _processed(self, logits: Row, negative_logits: Row | None) -> Row:
        if not (self._processors or self._banned()) and negative_logits is None:
            return logits
        row = self._copied(logits)
        if negative_logits is not None and self._request.guidance:
            guide(row, negative_logits[: self._size], self._request.guidance.scale)
        if self._request.sampling.processors and not row.max() > -np.inf:
            # A plug-in would get the blame for this row.
            raise self._no_token(logits, row)
        for processor in self._processors:
            processor.process(row)
        self._ban_end_tokens(row)
        return row

    def _pick(self, row: Row, top: int, ahead: Sequence[int], floor: float = LOWEST) -> int:
        if (self._greedy and not self._watermark) or row[top] == np.inf:
            return top
        candidates = self._candidates(row, top, floor)
        noise = self._noise.at(self._position + len(ahead))
        token = top if self._greedy else candidates.sample(noise)
        if not self._watermark:
            return token
        # The contestants keep their joint probability. The tournament picks among them.
        contestants, probabilities = candidates.head(CONTESTANTS)
        marked = self._watermark.reweigh(contestants, probabilities, ahead)
        if marked is None or token not in contestants:
            return token
        if self._greedy:
            return int(contestants[marked.argmax()])
        return noise.second_winner(contestants, marked)

    def _candidates(self, row: Row, top: int, floor: float) -> Candidates:
        if self._chain:
            return Candidates(row, top, 1.0)
        if self._mirostat:
            return Candidates(row, top, self._temperature, floor=floor)
        config = self._request.sampling
        return Candidates(
            row, top, self._temperature, top_k=config.top_k, top_p=config.top_p, min_p=config.min_p
        )

    def _copied(self, logits: Row) -> Row:
        self._scratch[: len(logits)] = logits
        self._scratch[len(logits) :] = -np.inf
        return self._scratch

    def _coin(self, ahead: int) -> float:
        return int(key_of(self._seed, self._choice, self._position + ahead, 3)) / 2**64

    def _banned(self, ahead: int = 0) -> list[int]:
        """The end and stop tokens that may not follow `ahead` uncommitted tokens."""
        early = self._position + ahead < self._request.min_tokens
        return self._early_ends if early else self._ignored_ends

    def _ban_end_tokens(self, row: Row, ahead: int = 0) -> None:
        if not (banned := self._banned(ahead)):
            return
        end_logits = row[banned]
        row[banned] = -np.inf
        # A grammar or a spent reasoning budget may force one of them.
        if (self._constraint or self._request.reasoning) and row.max() == -np.inf:
            row[banned] = end_logits

    def _no_token(self, logits: Row, row: Row) -> Exception:
        if np.isnan(row).any() or not logits.max() > -np.inf:
            return ModelFailedError(
                "The model's logits are NaN, or -inf for every token. Its file may be damaged, or "
                "its arithmetic may have overflowed."
            )
        return InvalidRequestError(
            "No token is left to sample: logit_bias, allowed_token_ids, bad_words, min_tokens, "
            "ignore_eos, the processors and the grammar together ban them all.",
            "logit_bias" if self._request.logit_bias else None,
        )


def _biases(request: GenerationRequest, suppressed: Sequence[int], size: int) -> list[Previewing]:
    processors: list[Previewing] = []
    if suppressed:
        processors.append(LogitBias(dict.fromkeys(suppressed, -np.inf), size))
    if request.allowed_tokens:
        processors.append(AllowedTokens(request.allowed_tokens, size))
    if request.bad_words:
        processors.append(BadWords(request.bad_words))
    if request.logit_bias:
        processors.append(LogitBias(request.logit_bias, size))
    return processors


def _penalties(request: GenerationRequest, vocabulary_size: int) -> list[Previewing]:
    config = request.sampling
    processors: list[Previewing] = []
    if config.repeat_penalty != 1 and config.repeat_last_n:
        processors.append(RepeatPenalty(config, request.prompt))
    if config.presence_penalty or config.frequency_penalty:
        processors.append(OccurrencePenalty(config, vocabulary_size))
    return processors
