"""Gives every pass one of two fixed shapes, for devices that compile a graph for each shape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.recipe import RecipeOptions
from foredraft.contracts.runner import Logits, Runner, RunnerLimits, Span, State
from foredraft.llama.devices import Device

_DEFAULT_WIDTH, _LEAST_WIDTH = 32, 4


def needs_static_shapes(options: RecipeOptions, devices: Sequence[Device]) -> bool:
    if options.static_shapes is None:
        return any(device.kind == "npu" for device in devices)
    return options.static_shapes


def static_width(options: RecipeOptions) -> int:
    return max(options.ubatch_size or _DEFAULT_WIDTH, _LEAST_WIDTH)


class StaticRunner:
    """A pass is one sequence's single token, or else is padded to `batch_rows` rows with as many
    outputs, and the padding is trimmed from the KV cache at once.

    Prompts and drafts share the wide shape, because OpenVINO keeps only one wide graph and
    compiles it again whenever the number of outputs changes.
    """

    def __init__(self, inner: Runner, model_name: str) -> None:
        if inner.limits.recurrent:
            raise ModelLoadError(
                f"{model_name} cannot run with static shapes: padding cannot be trimmed from a "
                "recurrent state. Set static_shapes to false, or use an attention model."
            )
        self._inner = inner
        self._width = inner.limits.batch_rows
        self.limits: RunnerLimits = replace(
            inner.limits,
            cells=inner.limits.cells - self._width,
            spare_branches=0,
            idle_cells_are_free=False,
        )
        # Compiles both graphs now. The wide one goes first, since a lone token would have
        # OpenVINO compile a wide graph with one output beside its own.
        for rows in (self._width, 1):
            self.decode([Span(0, 0, [0] * rows)])
            inner.truncate(0, 0)

    def decode(self, spans: Sequence[Span]) -> Logits:
        return np.concatenate([self._decode_alone(span) for span in spans])

    def _decode_alone(self, span: Span) -> Logits:
        first, *rest = *span.tokens, *span.guesses
        if rest:
            rest += [first] * (self._width - 1 - len(rest))
        logits = self._inner.decode([Span(span.slot, span.start, [first], True, rest)])
        self._inner.truncate(span.slot, span.start + span.rows)
        return logits[len(span.tokens) - 1 :][: span.output_rows].copy()

    def keep_branch(self, span: Span, path: Sequence[int]) -> None:
        self._inner.keep_branch(span, path)

    def truncate(self, slot: int, length: int) -> bool:
        return self._inner.truncate(slot, length)

    def share(self, source: int, target: int, length: int) -> None:
        self._inner.share(source, target, length)

    def state_size(self, slot: int) -> int:
        return self._inner.state_size(slot)

    def save(self, slot: int, *, partial: bool) -> State:
        return self._inner.save(slot, partial=partial)

    def restore(self, slot: int, state: State, *, partial: bool) -> bool:
        return self._inner.restore(slot, state, partial=partial)
