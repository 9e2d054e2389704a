"""Auxiliary hidden states: what a target's layers made of each row of its last pass."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from foredraft.contracts.runner import Features
from foredraft.llama import library
from foredraft.llama.model import LlamaModel
from foredraft.llama.pinned import facts
from foredraft.llama.runner import LlamaRunner

# In a list of auxiliary layers: the last hidden state, in place of a layer's input.
HIDDEN = None
AuxLayer = int | None


def missing_layer(model: LlamaModel, layers: Sequence[AuxLayer]) -> str | None:
    """Why the model cannot supply these features, if it cannot."""
    architecture = model.vocabulary.architecture
    readable = model.layers + (architecture in facts.LAST_LAYER_OUTPUT_ARCHITECTURES)
    for layer in layers:
        if layer is HIDDEN:
            if architecture not in facts.HIDDEN_STATE_ARCHITECTURES:
                return f"llama.cpp cannot read the last hidden state of a {architecture} model"
        elif architecture not in facts.LAYER_INPUT_ARCHITECTURES:
            return f"llama.cpp cannot read the layers of a {architecture} model"
        elif not 0 <= layer < readable:
            return f"it reads layer {layer}, and the target has layers 0 to {model.layers - 1}"
    return None


def feature_widths(model: LlamaModel, layers: Sequence[AuxLayer]) -> list[tuple[AuxLayer, int]]:
    return [(layer, model.hidden_width if layer is HIDDEN else model.width) for layer in layers]


class AuxHiddenStates:
    """They stay on: turning one on or off makes llama.cpp plan all its buffers again."""

    def __init__(self, target: LlamaRunner, layers: Sequence[AuxLayer]) -> None:
        self._target, self._context = target, target.native
        self._widths = feature_widths(target.model, layers)
        self.width = sum(width for _, width in self._widths)
        # The rows of a pass that took several calls. Its pages stay untouched until then.
        self._gathered = np.empty((target.limits.batch_rows, self.width), np.float32)
        # Whether they stay in a buffer on the device, and whether `read` can still get them.
        self.on_device, self.readable = False, True
        target.part_readers.append(self._gather)
        for layer in layers:
            if layer is None:
                llama_cpp.llama_set_embeddings_nextn(self._context, True, False)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(self._context, layer, True)

    def keep_on_device(self, head: LlamaRunner) -> None:
        """For an MTP or DFlash head, if llama.cpp can."""
        layers = [layer for layer, _ in self._widths if layer is not HIDDEN]
        # llama.cpp aborts on the wider state of a model with hyper-connections.
        if not layers and self.width == self._target.model.width:
            self.on_device = llama_cpp.llama_set_embeddings_nextn_dev(
                self._context, True
            ) and llama_cpp.llama_set_ctx_state_src(head.native, self._context)
        # This buffer holds the layers in ascending order, and cannot be read back.
        elif layers and layers == sorted(set(layers)):
            llama_cpp.llama_set_embeddings_layer_inp_dev(self._context, True)
            self.on_device, self.readable = llama_cpp.llama_supports_embd_row(head.native), False
        if not self.on_device:
            self.keep_on_host(head)

    def keep_on_host(self, head: LlamaRunner) -> None:
        self.on_device, self.readable = False, True
        llama_cpp.llama_set_ctx_state_src(head.native, None)
        llama_cpp.llama_set_embeddings_nextn_dev(self._context, False)
        llama_cpp.llama_set_embeddings_layer_inp_dev(self._context, False)

    @property
    def rows_on_device(self) -> bool:
        """Whether the buffer on the device holds every row of the last pass."""
        return self.on_device and not self._target.was_split

    def read(self, rows: Sequence[int]) -> Features:
        """A copy of these rows, which ascend, with the layers side by side."""
        return self._gathered[list(rows)] if self._target.was_split else self._read_buffers(rows)

    def _gather(self, rows: list[int]) -> None:
        self._gathered[rows] = self._read_buffers(range(len(rows)))

    def _read_buffers(self, rows: Sequence[int]) -> Features:
        if self.on_device:
            span = np.empty((rows[-1] + 1 - rows[0], self.width), np.float32)
            data = span.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            llama_cpp.llama_get_embeddings_nextn_rows(self._context, rows[0], len(span), data)
            return span[[row - rows[0] for row in rows]]
        parts = []
        for layer, width in self._widths:
            if layer is None:
                buffer = llama_cpp.llama_get_embeddings_nextn(self._context)
            else:
                buffer = llama_cpp.llama_get_embeddings_layer_inp(self._context, layer)
            whole = library.floats(buffer, rows[-1] + 1, width)
            adjacent = rows[-1] - rows[0] == len(rows) - 1
            parts.append(whole[rows[0] :] if adjacent else whole[list(rows)])
        return np.concatenate(parts, axis=1)
