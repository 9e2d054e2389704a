"""A loaded model's first cost curve."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat, PositiveInt

from foredraft.contracts.cost_model import WIDTHS, CostModel
from foredraft.contracts.runner import BatchEntry, Runner
from foredraft.llama.model import LlamaModel
from foredraft.loading.context import experts_used
from foredraft.loading.measure.records import Disturbance, Measurement, Record

# Every estimate is relative to one row, so that is timed most often, and twice running: the second
# pass reuses the first one's graph.
_ROUNDS = (
    (2, 1, 1, 4, 8, 1, 1, 16, 32),
    (1, 1, 2, 3, 4, 6, 8, 1, 1, 12, 16),
    (1, 1, *WIDTHS[1:9], 1, 1, 16, 24, 32),
    (1, *WIDTHS[:8], 1, 1, 48, 64),
    (1, *WIDTHS[:10]),
)
_BUDGET_SECONDS = 3.0
# First estimates, which live steps correct: how many quantized products take as long as one of
# attention's, and the time to build a graph for each layer.
_ATTENTION_PRICE = 3
_RESHAPE_SECONDS_PER_LAYER = 40e-6
# A mixture of experts pays for each expert that a pass calls for, and neighbouring tokens of real
# text call for many of the same.
_TEXT = """The river had risen overnight, so the ferry stayed at the far bank and we walked
upstream to the old bridge. On the way she explained why the tests had failed: the cache was filled
before the settings were read, and nothing ever cleared it. The fix is to pass them in.

def load_settings(path, defaults=None):
    settings = dict(defaults or {})
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            key, separator, value = line.partition("=")
            if not separator:
                raise ValueError(f"Line {number} has no value")
            settings[key.strip()] = value.strip()
    return settings

After that, each call sees the current values, and the result no longer depends on their order.
"""


@dataclass(frozen=True)
class Timings(Measurement):
    # The rows and seconds of each pass, in order.
    passes: tuple[tuple[PositiveInt, Annotated[FiniteFloat, Field(gt=0)]], ...]

    def __post_init__(self) -> None:
        if 1 not in dict(self.passes):
            raise ValueError("every estimate needs a pass of one row")


def measure_curve(
    runner: Runner,
    model: LlamaModel,
    cell_bytes: float,
    folder: Path | None,
    setup: str,
    watch: Disturbance,
) -> CostModel:
    """`setup` names all else that the cost of a pass depends on. `watch` began with the load."""
    limits = runner.limits
    shape = limits.slots, limits.batch_rows, limits.output_rows, limits.snapshot_rows
    record = Record(Timings, folder, model.path, setup, shape)
    # Whatever is known, a first pass takes longer and may fail, so no request should run it.
    time_pass(runner, [0], [0] * (limits.output_rows > 1))
    known = record.read(watch) or record.measure(lambda: _time_passes(runner, sample_tokens(model)))
    # Filling a context would take too long, so attention is priced from its size.
    products = cell_bytes / 2 * _heads_per_cache_head(model)
    return CostModel.fit(
        known.passes,
        experts_used=experts_used(model),
        cell_share=cell_bytes / model.weight_bytes,
        row_cell_share=_ATTENTION_PRICE * products / model.parameters,
        reshape_seconds=model.layers * _RESHAPE_SECONDS_PER_LAYER,
        reshaped=not limits.captures_graphs,
        ubatch_rows=limits.ubatch_rows,
    )


def sample_tokens(model: LlamaModel) -> Sequence[int]:
    return model.vocabulary.encode(_TEXT) or [0]


def _heads_per_cache_head(model: LlamaModel) -> float:
    heads, cache_heads = (model.vocabulary.setting(f"attention.head_count{n}") for n in ("", "_kv"))
    # Where the counts differ by layer they are arrays, which cannot be read this way.
    known = heads.isdigit() and cache_heads.isdigit() and int(cache_heads)
    return int(heads) / int(cache_heads) if known else 4.0


def time_pass(runner: Runner, tokens: Sequence[int], draft: Sequence[int] = ()) -> float:
    """In the empty slot 0, which is left empty."""
    seconds = runner.submit([BatchEntry(0, 0, tokens, outputs=True, draft=draft)]).wait().seconds
    runner.truncate(0, 0)
    return seconds


def _time_passes(runner: Runner, sample: Sequence[int]) -> Timings:
    """Passes of each width in an empty slot, interleaved."""
    text = cycle(sample)
    # After a change of width CUDA runs one pass directly, captures the next, and then replays.
    repeats = 3 if runner.limits.captures_graphs else 1

    deadline = time.perf_counter() + _BUDGET_SECONDS
    timings = []
    for round_number, widths in enumerate(_ROUNDS):
        for rows in (rows for rows in widths if rows <= runner.limits.output_rows):
            # However slow the model, the narrow passes are timed twice.
            if time.perf_counter() > deadline and (round_number > 1 or rows > 8):
                break
            for _ in range(repeats):
                seconds = time_pass(runner, [next(text)], list(islice(text, rows - 1)))
            timings.append((rows, seconds))
    return Timings(tuple(timings))
