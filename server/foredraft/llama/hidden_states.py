"""Auxiliary hidden states: what a target's layers made of each row of its last pass."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from foredraft.contracts.runner import Features
from foredraft.llama import library
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner

# llama.cpp cannot be asked which graphs offer what: it aborts, or leaves the buffer unwritten.
# These lists follow src/models/ at the pinned commit (t_layer_inp, t_h_nextn and graph_mtp).
_LAYER_INPUTS = frozenset({
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss", "granite",
    "granite_swa", "granitehybrid", "granitemoe", "graniteswitch", "hunyuan-dense", "hunyuan_vl",
    "k2-horizon", "lfm2", "lfm2moe", "lfm3", "llama", "maion-coder", "mimo2", "minicpm",
    "minimax-01", "minimax-m2", "minimax-m3", "mistral-large4", "muse-glimmer", "muse-spark",
    "nanbeige", "nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe",
    "qwen3next", "qwen3vl", "qwen4exp", "ricursive", "sensenova_u1", "zaya1",
})  # fmt: skip
# These also offer the last layer's output, as the input of a layer after it.
_LAST_LAYER_OUTPUT = frozenset(
    {"deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe"}
)
MTP_ARCHITECTURES = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe",
    "glm5-next", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next",
    "qwen4exp", "step35", "xing4_0",
})  # fmt: skip
SEVERAL_MTP_LAYERS = frozenset({"hy_v3", "mimo2", "step35"})
_HIDDEN_STATE = MTP_ARCHITECTURES | {"gemma4", "gpt-oss", "nemotron_h"}

# In a list of auxiliary layers: the last hidden state, in place of a layer's input.
HIDDEN = None
AuxLayer = int | None


def missing_layer(model: LlamaModel, layers: Sequence[AuxLayer]) -> str | None:
    """Why the model cannot supply these features, if it cannot."""
    architecture = model.vocabulary.architecture
    for layer in layers:
        if architecture not in (_HIDDEN_STATE if layer is HIDDEN else _LAYER_INPUTS):
            what = "last hidden state" if layer is HIDDEN else "layers"
            return f"llama.cpp cannot read the {what} of a {architecture} model"
        if layer is not None and not 0 <= layer < model.layers + (
            architecture in _LAST_LAYER_OUTPUT
        ):
            return f"it reads layer {layer}, and the target has layers 0 to {model.layers - 1}"
    return None


class AuxHiddenStates:
    """They stay on: turning one on or off makes llama.cpp plan all its buffers again."""

    def __init__(self, target: LlamaRunner, layers: Sequence[AuxLayer]) -> None:
        self._target, self._context, model = target, target.native, target.model
        self._widths = [
            (layer, model.hidden_width if layer is HIDDEN else model.width) for layer in layers
        ]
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

    def keep_hidden_state_on_device(self, head: LlamaRunner) -> None:
        """For an MTP head, if llama.cpp can."""
        # It aborts on the wider state of a model with hyper-connections.
        if self.width != self._target.model.width:
            return
        self.on_device = llama_cpp.llama_set_embeddings_nextn_dev(
            self._context, True
        ) and llama_cpp.llama_set_ctx_state_src(head.native, self._context)
        if not self.on_device:
            llama_cpp.llama_set_ctx_state_src(head.native, None)
            llama_cpp.llama_set_embeddings_nextn_dev(self._context, False)

    def keep_layers_on_device(self, head: LlamaRunner) -> None:
        """For a DFlash head, if llama.cpp can. It has no way to read that buffer back, so the
        target's passes must never take several calls."""
        layers = [layer for layer, _ in self._widths if layer is not None]
        # The buffer holds them in ascending order.
        if layers == sorted(set(layers)):
            llama_cpp.llama_set_embeddings_layer_inp_dev(self._context, True)
            self.on_device = llama_cpp.llama_supports_embd_row(head.native)
            self.readable = not self.on_device
            llama_cpp.llama_set_embeddings_layer_inp_dev(self._context, self.on_device)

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
