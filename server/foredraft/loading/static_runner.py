"""Gives every pass a fixed shape, for devices that compile a graph for each shape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.contracts.recipe import RecipeOptions
from foredraft.contracts.runner import BatchEntry, Logits, Runner, State
from foredraft.kv_cache.cache import Capabilities
from foredraft.llama.devices import Device

_DEFAULT_WIDTH, _LEAST_WIDTH = 32, 4


def needs_static_shapes(options: RecipeOptions, devices: Sequence[Device]) -> bool:
    if options.static_shapes is None:
        return any(device.kind == "npu" for device in devices)
    return options.static_shapes


def static_width(options: RecipeOptions) -> int:
    return max(options.ubatch_size or _DEFAULT_WIDTH, _LEAST_WIDTH)


class StaticRunner(Runner):
    """Every pass holds one sequence and has `output_rows` outputs, since OpenVINO fails when their
    number changes. Its rows are padded to `batch_rows`, and the padding is trimmed at once.

    A runner with one output verifies no drafts, and runs a lone token without padding.
    """

    def __init__(self, inner: Runner, model_name: str) -> None:
        if Capabilities.of(inner.limits).undoable_rows is not None:
            raise ModelLoadError(
                f"{model_name} cannot run with static shapes: padding cannot be trimmed from a "
                "recurrent state. Set static_shapes to false, or use an attention model."
            )
        self._inner = inner
        self._width = inner.limits.batch_rows
        self.limits = replace(
            inner.limits,
            cells=inner.limits.cells - self._width,
            spare_branches=0,
            idle_cells_are_free=False,
        )
        # Compiles the graphs now, and not inside a timed pass.
        try:
            self.decode([BatchEntry(0, 0, [0] * self._width)])
        except ModelFailedError as error:
            raise ModelLoadError(f"{model_name} cannot run with static shapes: {error}") from error
        inner.truncate(0, 0)

    def decode(self, entries: Sequence[BatchEntry]) -> Logits:
        return np.concatenate([self._decode_alone(entry) for entry in entries])

    def _decode_alone(self, entry: BatchEntry) -> Logits:
        slot, start, tokens = entry.slot, entry.start, [*entry.tokens, *entry.draft]
        padding = self._width - len(tokens)
        if self.limits.output_rows > 1:
            rest = tokens[1:] + tokens[-1:] * padding
            logits = self._inner.decode([BatchEntry(slot, start, tokens[:1], True, rest)])
            logits = logits[0 if entry.all_outputs else len(entry.tokens) - 1 :]
        else:
            padding = padding if len(tokens) > 1 else 0
            logits = self._inner.decode([BatchEntry(slot, start, tokens, True, padding=padding)])
        self._inner.truncate(slot, start + entry.rows)
        self.variance = self._inner.variance
        return logits[: entry.output_rows].copy()

    def keep_branch(self, entry: BatchEntry, accepted: Sequence[int]) -> None:
        self._inner.keep_branch(entry, accepted)

    def truncate(self, slot: int, position: int) -> bool:
        return self._inner.truncate(slot, position)

    def share(self, source: int, target: int, position: int, first: int = 0) -> None:
        self._inner.share(source, target, position, first)

    def save(self, slot: int, *, partial: bool) -> State:
        return self._inner.save(slot, partial=partial)

    def restore(self, slot: int, state: State, *, partial: bool) -> bool:
        return self._inner.restore(slot, state, partial=partial)
