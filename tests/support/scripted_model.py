"""A model whose logits are a function of the context, behind the engine's `Runner` protocol.

It keeps real cells, refuses what llama.cpp would refuse, and fails on what would abort it.
"""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from foredraft.contracts.cost_model import CostModel, RunningMean
from foredraft.contracts.events import Delta, Failed, Finished
from foredraft.contracts.model import EngineInfo
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.runner import ROOT, Runner, RunnerLimits
from foredraft.engine.engine import Engine
from foredraft.kv_cache.cache import KvCache
from foredraft.speculation.drafters.models.draft_simple import DraftModelDrafter
from foredraft.speculation.drafters.registry import retrieval_drafters
from foredraft.speculation.planner import Planner
from foredraft.speculation.speculator import Speculator

END = 256
LIMITS = RunnerLimits(cells=2048, slots=12, batch_rows=64, output_rows=48, spare_branches=6)
# Stated curves, in seconds: rows that are almost free, and rows that cost 40% of a step each.
FLAT_CURVE = ((1, 0.020), (64, 0.026))
STEEP_CURVE = ((1, 0.076), (64, 1.990))


class ByteVocabulary:
    """A token for each byte, an end token, and any further pieces."""

    bos = None
    eos = END
    adds_bos = False

    def __init__(self, extra=()):
        self.pieces = [*(bytes([byte]) for byte in range(256)), b"<end>", *extra]
        self.control_tokens = {"<end>": END}
        self.end_tokens = frozenset({END})

    def encode(self, text, *, special=False):
        return list(text.encode())


def babbler(alphabet=b"abcde \n", size=257, end_chance=0.0, salt=0):
    """Logits that mostly follow the last two tokens, and a little the whole context.

    The text repeats itself in part, so that retrieval drafts are both accepted and rejected.
    """
    letters = np.frombuffer(alphabet, np.uint8)

    def logits(context):
        recent = np.random.default_rng([salt, *context[-2:]])
        whole = np.random.default_rng(
            zlib.crc32(np.array(context, np.int64).astype(np.int32).tobytes())
        )
        row = np.full(size, -30.0, np.float32)
        row[letters] = 3 * recent.standard_normal(len(letters)) + whole.standard_normal(
            len(letters)
        )
        if whole.random() < end_chance:
            row[END] = 30
        return row

    return logits


def reciter(prompt_length, answer, size=257):
    """Logits that write `answer` after the prompt, and then the end token."""

    def logits(context):
        row, at = np.full(size, -30.0, np.float32), len(context) - prompt_length
        row[answer[at] if 0 <= at < len(answer) else END] = 0
        return row

    return logits


class ScriptedRunner(Runner):
    def __init__(self, logits, limits=LIMITS, **changes):
        self.limits = replace(limits, **changes)
        if self.limits.rollback != "truncate":
            self.limits = replace(self.limits, spare_branches=0)
        self.logits = logits
        self.passes = []
        # By slot: (cell, token) for each position, and how many tokens it can still take back.
        # The last slot is a spare branch's.
        self.held = [[] for _ in range(self.limits.slots + 1)]
        self._undoable = [0] * len(self.held)
        self._state_length = [0] * len(self.held)

    @property
    def used_cells(self):
        return len({id(cell) for slot in self.held for cell, _ in slot})

    def tokens(self, slot):
        return [token for _, token in self.held[slot]]

    def decode(self, entries):
        limits, rows = self.limits, []
        assert len({entry.slot for entry in entries}) == len(entries) > 0
        assert sum(entry.rows for entry in entries) <= limits.batch_rows
        assert sum(entry.output_rows for entry in entries) <= limits.output_rows
        assert sum(entry.rows for entry in entries) + self.used_cells <= limits.cells
        trees = [entry.parents for entry in entries if entry.parents is not None]
        assert sum(len(tree) - len(set(tree)) for tree in trees) <= limits.spare_branches
        self.passes.append(list(entries))
        for entry in entries:
            assert entry.tokens
            assert entry.start == len(self.held[entry.slot]) == self._state_length[entry.slot]
            contexts = {ROOT: [*self.tokens(entry.slot), *entry.tokens]}
            parents = entry.parents or range(-1, len(entry.draft) - 1)
            for node, (parent, token) in enumerate(zip(parents, entry.draft, strict=True)):
                contexts[node] = [*contexts[parent], token]
            if entry.all_outputs:
                rows += [
                    self.logits(contexts[ROOT][: entry.start + n + 1]) for n in range(entry.rows)
                ]
            rows += [self.logits(context) for context in contexts.values() if entry.outputs]
            added = [*entry.tokens, *entry.draft, *[0] * entry.padding]
            self.held[entry.slot] += [(object(), token) for token in added]
            self._state_length[entry.slot] += entry.rows
            fits = entry.rows <= limits.snapshot_rows or limits.rollback == "window"
            self._undoable[entry.slot] = entry.rows - 1 if fits else 0
        return np.array(rows, np.float32)

    def keep_branch(self, entry, accepted):
        held, fork = self.held[entry.slot], entry.start + len(entry.tokens)
        held[fork:] = [held[fork + node] for node in accepted]
        self._state_length[entry.slot] = len(held)

    def truncate(self, slot, length):
        back = self._state_length[slot] - length
        short = len(self.held[slot]) < self.limits.window
        if (
            length
            and self.limits.rollback != "truncate"
            and not short
            and back > self._undoable[slot]
        ):
            return False
        del self.held[slot][length:]
        self._undoable[slot], self._state_length[slot] = 0, len(self.held[slot])
        return True

    def share(self, source, target, length, first=0):
        assert not self.held[target]
        self.held[target] = self.held[source][first:length]
        # No pass may follow where only the cells were shared.
        whole = self.limits.rollback == "truncate" and not first
        self._state_length[target] = len(self.held[target]) if whole else -1

    def save(self, slot, *, partial):
        """The cells, and then a checkpoint: the number of tokens and their checksum."""
        tokens = np.array(self.tokens(slot), np.int64)
        checkpoint = np.array([len(tokens), zlib.crc32(tokens)], np.int64)
        return (checkpoint if partial else np.concatenate([tokens, checkpoint])).view(np.uint8)

    def restore(self, slot, state, *, partial):
        *tokens, length, checksum = state.view(np.int64).tolist()
        if not partial:
            assert not self.held[slot] and self.used_cells + len(tokens) <= self.limits.cells
            self.held[slot] = [(object(), token) for token in tokens]
        if self.limits.rollback == "truncate":
            length = len(tokens)
        else:
            assert zlib.crc32(np.array(self.tokens(slot)[:length], np.int64)) == checksum
        self._undoable[slot], self._state_length[slot] = 0, length
        return True


class ScriptedLayout:
    cell_bytes = 8
    signature = b"scripted"

    def split(self, state, count):
        assert state.size == 8 * (count + 2)
        return state[:-16].reshape(count, 8)

    def join(self, parts, count, checkpoint):
        cells = np.concatenate(list(parts))[:count].ravel()
        assert cells.size == 8 * count
        return np.concatenate([cells, np.zeros(16, np.uint8) if checkpoint is None else checkpoint])


class _Free(RunningMean):
    def observe_seconds(self, seconds):
        pass


class StatedCurve(CostModel):
    """Ignores the clock, so that plans are the same in every run."""

    def __init__(self, points, *, timed=False):
        """With `timed`, what a step does beside its pass takes the time that it really does."""
        super().__init__(points)
        if not timed:
            self.step = self.token = self.state = self.branch = _Free()

    def observe(self, *_):
        pass


def scripted_draft_model(logits, size=257, curve=((1, 0.001), (64, 0.002)), **limits):
    """The real `draft-simple` drafter on a scripted model."""
    return DraftModelDrafter(ScriptedRunner(logits, slots=4, **limits), StatedCurve(curve), size)


def scripted_engine(
    runner,
    vocabulary=None,
    *,
    drafters=(),
    config=None,
    curve=FLAT_CURVE,
    parallel=4,
    cache_bytes=1 << 20,
    source=None,
    clock=None,
    timed=False,
    **parts,
):
    """The real engine, with the retrieval drafters and any others given. Without a `clock`,
    drafting takes no time."""
    vocabulary, config = vocabulary or ByteVocabulary(), config or SpeculativeConfig()
    planner = Planner(StatedCurve(curve, timed=timed), runner.limits)
    every = [*retrieval_drafters(vocabulary, source), *drafters]
    speculator = Speculator(every, config, planner, vocabulary.end_tokens, clock or float)
    info = EngineInfo(
        context_size=runner.limits.cells,
        parallel=parallel,
        threads=1,
        flash_attn=False,
        device="scripted",
        gpu_layers=0,
        kernels="stock",
        kernels_reason="the model is scripted",
        batch_invariant=True,
        static_shapes=False,
        rollback=runner.limits.rollback,
        drafters=tuple(d.name for d in speculator.select(config)),
        prefix_cache_bytes=cache_bytes,
    )
    parts.setdefault("layout", ScriptedLayout())
    return Engine(info, KvCache(runner), vocabulary, speculator, **parts)


@dataclass
class Outcome:
    text: str = ""
    tokens: list = field(default_factory=list)
    finished: Finished | None = None
    error: Exception | None = None

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def drafted(self):
        return self.finished.speculation.total


def collect(events, outcomes):
    """Adds events to a dict of outcomes by (request id, choice)."""
    for event in events:
        outcome = outcomes.setdefault((event.request_id, getattr(event, "choice", 0)), Outcome())
        if isinstance(event, Failed):
            outcome.error = event.error
            continue
        assert outcome.finished is None
        if isinstance(event, Delta):
            outcome.text += event.text
            outcome.tokens += event.tokens
        else:
            outcome.finished = event
    return outcomes


def drain(engine, outcomes=None):
    outcomes = {} if outcomes is None else outcomes
    for _ in range(100_000):
        if not engine.busy:
            return outcomes
        collect(engine.step(), outcomes)
    raise AssertionError("the engine never went idle")


def generate(engine, request):
    """Runs one request, on a scripted or a real engine, and returns its first choice."""
    engine.submit(request)
    return drain(engine)[request.id, 0]
