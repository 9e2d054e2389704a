"""A program written against the last release. It must go on running without an edit.

python third_party.py ENGINE_FACTORY MODEL
"""

import os
import sys
from pathlib import Path

from foredraft.contracts.events import Delta, Finished, Token
from foredraft.contracts.model import EngineInfo, EngineLoad
from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats

SPEC_FIELDS = ("recipe", "main_path", "draft_path", "tuning_folder")
REQUEST_FIELDS = (
    "id", "prompt", "sampling", "speculation", "max_tokens", "choices", "stop", "ignore_eos",
    "logit_bias", "top_logprobs", "grammar", "guidance", "spelled_tokens", "cache_prompt",
    "boundaries", "prediction", "hints", "scope", "use_history",
)  # fmt: skip


class CountingEngine:
    """Writes "0 1 2 ...". It has the members of the released `ModelEngine`, and no others."""

    def __init__(self, spec):
        assert all(hasattr(spec, name) for name in SPEC_FIELDS)
        self.info = EngineInfo(
            1024, 1, 1, False, "abacus", 0, "stock", None, False, False, "none", ("beads",), 0
        )
        self._running = {}

    @property
    def busy(self):
        return bool(self._running)

    def submit(self, request):
        assert all(hasattr(request, name) for name in REQUEST_FIELDS)
        self._running[request.id] = self._write(request)

    def cancel(self, request_id):
        pass

    def step(self):
        events = [next(writing) for writing in self._running.values()]
        for event in events:
            if isinstance(event, Finished):
                del self._running[event.request_id]
        return events

    def load(self):
        return EngineLoad(len(self._running), 0, 0.0, 0, (), 0, 0.0)

    def _write(self, request):
        for number in range(request.max_tokens):
            yield Delta(request.id, 0, f"{number} ", (Token(number),))
        drafts = SpeculationStats({"beads": DraftStats(1, 3, (1, 1))}, 0.1, 0.2)
        yield Finished(
            request.id, 0, "length", None, len(request.prompt), 1, request.max_tokens,
            0.0, 0.1, 0.1, drafts,
        )  # fmt: skip


class Spelling:
    """A logits processor that makes the model spell out a word, a byte at a time."""

    def __init__(self, context):
        assert context.prompt and isinstance(context.seed, int)
        self._left = [context.vocabulary.encode(letter)[0] for letter in context.options["word"]]

    def process(self, logits):
        logits[self._left[0]] += 1000

    def commit(self, token):
        self._left.remove(token)


if __name__ == "__main__":
    from foredraft.api.server import run_server
    from foredraft.api.settings import ServerSettings
    from foredraft.catalog.catalog import Catalog

    catalog = Catalog(Path(os.environ["FOREDRAFT_HOME"]), recipe_folders=())
    run_server([sys.argv[2]], ServerSettings.read(port=0), catalog, engine_factory=sys.argv[1])
