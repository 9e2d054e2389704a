"""A stand-in for the engine that misbehaves on cue, to test what surrounds it.

A prompt's `<<text>>` is the reply, written one token a step; with `[describe]` the reply is the
engine's request as JSON. The cues `[slow]`, `[endless]`, `[hang]`, `[abort]`, `[raise]`, `[refuse]`
and `[poison]` may stand anywhere in it. A recipe's labels are cues for the load: `refuse`, `abort`,
`degraded`, `unfit`, which `check_spec` refuses, and `gate`, which waits for a file `gate` in the
home.
"""

import codecs
import itertools
import os
import re
import resource
import sys
import time
from collections import Counter
from pathlib import Path

from pydantic_core import to_json

from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.events import ChoiceProgress, Delta, Finished, Logprobs, Token
from foredraft.contracts.model import EngineInfo, ModelEngine, SchedulerStats
from foredraft.llama.vocabulary import LlamaVocabulary


def _abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("ggml.c:1: GGML_ASSERT(strings_attached) failed", file=sys.stderr, flush=True)
    os.abort()


def check_spec(spec):
    if "unfit" in spec.recipe.labels:
        raise ModelLoadError("The puppet is unfit.")


class PuppetEngine(ModelEngine):
    def __init__(self, spec):
        labels = spec.recipe.labels
        if "refuse" in labels:
            raise ModelLoadError("The puppet refuses to load.")
        if "abort" in labels:
            _abort()
        while "gate" in labels and not (Path(spec.tuning_folder).parent / "gate").exists():
            time.sleep(0.02)
        self._vocabulary = LlamaVocabulary.open(spec.main_path)
        self._choices = {}
        self._written = Counter()
        self._cancelled = set()
        self._steps = 0
        self.info = EngineInfo(
            context_size=spec.recipe.recipe_options.ctx_size,
            parallel=4,
            threads=1,
            flash_attn=False,
            device="CPU",
            gpu_layers=0,
            kernels="stock",
            kernels_reason=None,
            batch_invariant=False,
            static_shapes=False,
            rollback="none",
            drafters=(),
            prefix_cache_bytes=0,
            degraded=("A GPU sits unused.",) if "degraded" in labels else (),
        )

    @property
    def busy(self):
        return bool(self._choices)

    def submit(self, request):
        pieces = self._vocabulary.pieces
        prompt = b"".join(pieces[token] for token in request.prompt).decode(errors="replace")
        if "[refuse]" in prompt:
            raise InvalidRequestError("The puppet refuses.", "prompt")
        if "[poison]" in prompt:
            _abort()
        for choice in range(request.choices):
            self._choices[request.id, choice] = self._write(request, choice, prompt)

    def cancel(self, request_id):
        self._cancelled.add(request_id)

    def step(self):
        self._steps += 1
        events = [next(writing) for writing in self._choices.values()]
        for event in events:
            key = event.request_id, event.choice
            self._written[key] += 1
            if isinstance(event, Finished):
                del self._choices[key], self._written[key]
        return events

    def stats(self):
        progress = [ChoiceProgress(*key, completion_tokens=n) for key, n in self._written.items()]
        running = len({key[0] for key in self._choices})
        return SchedulerStats(running=running, steps=self._steps, progress=tuple(progress))

    def _write(self, request, choice, prompt):
        replies = re.findall(r"<<(.*?)>>(?!>)", prompt, re.DOTALL) or ["Hello there."]
        if "[describe]" in prompt:
            # Escaped, so that the markup in a prompt or a grammar is not read as a call.
            described = to_json({**vars(request), "prompt_text": prompt}).decode()
            replies = [described.replace("<", "\\u003c")]
        tokens = self._vocabulary.encode(replies[-1])
        decoder = codecs.getincrementaldecoder("utf-8")()
        written, reason = 0, "stop"
        for token in itertools.cycle(tokens) if "[endless]" in prompt else tokens:
            if request.id in self._cancelled or written == request.max_tokens:
                reason = "cancelled" if request.id in self._cancelled else "length"
                break
            rivals = tuple((rival, -2.0) for rival in range(request.top_logprobs or 0))
            scores = None if request.top_logprobs is None else Logprobs(-0.5, rivals)
            text = decoder.decode(self._vocabulary.pieces[token])
            yield Delta(request.id, choice, text, (Token(token, logprobs=scores),))
            written += 1
            self._misbehave(prompt)
        yield Finished(
            request.id, choice, reason, prompt_tokens=len(request.prompt),
            completion_tokens=written, decoded_tokens=max(0, written - 1), prefill_seconds=0.01,
            decode_seconds=0.01 * written,
        )  # fmt: skip

    def _misbehave(self, prompt):
        if "[abort]" in prompt:
            _abort()
        if "[raise]" in prompt:
            raise ZeroDivisionError("a tangled string")
        if "[slow]" in prompt or "[hang]" in prompt:
            time.sleep(0.02 if "[slow]" in prompt else 3600)
