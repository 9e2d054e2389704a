"""The context of a trained head, whose rows take a target's features."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.runner import BatchEntry, Features, Logits, spread
from foredraft.llama import kernels, library
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner

# llama.cpp calls samplers in the order of their sequence ids, and no sequence has this one.
_AFTER_ALL_SEQUENCES = 256
# The encoder computes no logits, but llama.cpp keeps room for them: megabytes for each row.
_ENCODED_ROWS = 16


def target_layers(model: LlamaModel) -> list[int]:
    """The target's layers whose inputs an EAGLE-3 or DFlash head was trained on."""
    count = llama_cpp.llama_model_target_layer_ids_n(model.native)
    layers = llama_cpp.llama_model_target_layer_ids(model.native)
    return [layers[index] for index in range(count)] if layers else []


def drafted_tokens(model: LlamaModel) -> NDArray[np.int64] | None:
    """The token of each row of the output layer, for a head with a reduced vocabulary."""
    if info := read_header(model.path).tensors.get("d2t"):
        return np.fromfile(model.path, np.int64, info.size // 8, offset=info.offset)
    return None


def mask_token(model: LlamaModel) -> int | None:
    vocabulary = llama_cpp.llama_model_get_vocab(model.native)
    token = llama_cpp.llama_vocab_mask(vocabulary) if vocabulary else -1
    return token if 0 <= token < model.vocabulary.size else None


class HeadRunner(LlamaRunner):
    """Its slots are the target's. `decode` runs a pass of tokens alone."""

    def __init__(
        self, model: LlamaModel, settings: ContextSettings, target: LlamaRunner, *, mtp: bool
    ) -> None:
        params = settings.native()
        # A head may borrow its target's embeddings, output layer or KV cache.
        params.ctx_other = target.native
        # A head has few layers, so keeping more than its window is cheaper than losing it.
        params.swa_full = True
        if mtp:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        super().__init__(model, settings, params)
        llama_cpp.llama_set_embeddings_nextn(self.native, True, True)
        self._row_batch: Any = None
        self._pruner: Any = None

    def close(self) -> None:
        if self._row_batch:
            llama_cpp.llama_batch_ext_free(self._row_batch)
        super().close()
        if self._pruner:
            llama_cpp.llama_sampler_free(self._pruner)

    def prune_graphs(self) -> None:
        """From now on a row whose output is not read gets only its keys and values computed.

        That holds on any device for a pass without outputs, and on the CPU for the others too.
        """
        if native := kernels.active_library():
            params = llama_cpp.llama_sampler_chain_default_params()
            self._pruner = llama_cpp.llama_sampler_chain_init(params)
            llama_cpp.llama_sampler_chain_add(self._pruner, native.new_graph_pruner())
            llama_cpp.llama_set_sampler(self.native, _AFTER_ALL_SEQUENCES, self._pruner)

    def set_causal(self, causal: bool) -> None:
        llama_cpp.llama_set_causal_attn(self.native, causal)

    def return_every_hidden_row(self) -> None:
        """`hidden` then has all the rows of a pass, which needs to ask for no logits."""
        llama_cpp.llama_set_embeddings_nextn(self.native, True, False)

    def use_mtp_layer(self, layer: int) -> None:
        llama_cpp.llama_set_nextn_layer_offset(self.native, layer)

    def decode(self, entries: Sequence[BatchEntry]) -> Logits:
        output = self.submit(entries, candidates=True).wait()
        return self._whole_rows(output.values, output.candidates)

    def _whole_rows(self, values: Logits, candidates: NDArray[np.int32] | None) -> Logits:
        """Where the device picked the top candidates, no other token is drafted."""
        if candidates is None:
            return values
        return spread(values, candidates, self.model.vocabulary.size)

    def decode_pairs(self, entries: Sequence[BatchEntry], features: Features) -> Logits:
        """A pass in which each token comes with a row of `features`."""
        wanted = b"".join(bytes(e.rows - e.output_rows) + b"\1" * e.output_rows for e in entries)
        return self._decode_pairs(entries, features, wanted)

    def decode_last(
        self, entries: Sequence[BatchEntry], features: Features
    ) -> list[tuple[Logits, Features]]:
        """Like `decode_pairs`, for the logits and the hidden state of each entry's last row.

        Some graphs ignore which rows are marked as outputs and return the first ones. So all
        rows are marked, and they must be few enough for `can_output`.
        """
        entries = [BatchEntry(e.slot, e.start, e.tokens, all_outputs=True) for e in entries]
        wanted = b"".join(bytes(entry.rows - 1) + b"\1" for entry in entries)
        logits = self._decode_pairs(entries, features, wanted)
        last = [end - 1 for end in accumulate(entry.rows for entry in entries)]
        hidden = self._hidden(len(wanted))
        return [(logits[row], hidden[row : row + 1].copy()) for row in last]

    def can_output(self, rows: Sequence[int]) -> bool:
        """Given each entry's. A device that picks top candidates would have to stop doing so, and
        to plan its buffers again."""
        limits = self.limits
        most = limits.candidate_rows or limits.output_rows
        return sum(rows) <= limits.output_rows and max(rows) <= most

    def _decode_pairs(
        self, entries: Sequence[BatchEntry], features: Features, wanted: bytes
    ) -> Logits:
        features = self._fill(entries, features)
        top = self._choose_output(entries, candidates=True)
        with kernels.computing_only(wanted):
            self._run(self._batch.with_features(features, tokens=True))
        return self._whole_rows(*self._read(entries, top))

    def write_device_rows(
        self, slot: int, position: int, rows: Sequence[int], tokens: Sequence[int] | None
    ) -> None:
        """Like `decode_pairs` with no outputs, or without `tokens` like `inject`, for features
        that are these rows of the target's buffer on the device."""
        batch = self._row_batch = self._row_batch or llama_cpp.llama_batch_ext_init(self.native)
        llama_cpp.llama_batch_ext_clear(batch)
        for index, row in enumerate(rows):
            if tokens is None:
                llama_cpp.llama_batch_ext_add_embd_row(batch, slot, row)
            else:
                llama_cpp.llama_batch_ext_add_token(batch, slot, tokens[index])
                llama_cpp.llama_batch_ext_set_embd_state_row(batch, index, row)
            sections: Any = (ctypes.c_int32 * 4)(*[position + index] * 3, 0)
            llama_cpp.llama_batch_ext_set_pos(batch, index, sections)
        with kernels.computing_only(bytes(len(rows))):
            kind = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
            status = llama_cpp.llama_process(self.native, kind, batch)
        library.check(status, "decode")
        self.model.check_files()

    def inject(self, entries: Sequence[BatchEntry], features: Features) -> None:
        """Turns `features` into cells. The entries give only their places."""
        features = self._fill(entries, features)
        self._run(self._batch.with_features(features, tokens=False))
        self._read(entries, top=False)

    def encode(self, features: Features) -> Features:
        """Fuses the auxiliary hidden states into rows as wide as the head."""
        starts = range(0, len(features), _ENCODED_ROWS)
        return np.concatenate([self._encode(features[at : at + _ENCODED_ROWS]) for at in starts])

    def _encode(self, features: Features) -> Features:
        # The encoder writes no cells, but llama.cpp still checks that the positions follow on.
        features = self._fill([BatchEntry(0, self.held(0), [0] * len(features))], features)
        batch = self._batch.with_features(features, tokens=False)
        # The encoder outputs every row, and complains unless each is marked so or none is.
        batch.logits = None  # type: ignore[assignment]
        library.check(llama_cpp.llama_encode(self.native, batch), "encode")
        return self.hidden(len(features))

    def hidden(self, outputs: int) -> Features:
        """A copy of the head's own hidden state at the last pass's outputs."""
        return self._hidden(outputs).copy()

    def _hidden(self, outputs: int) -> Features:
        buffer = llama_cpp.llama_get_embeddings_nextn(self.native)
        return library.floats(buffer, outputs, self.model.hidden_width)

    def _fill(self, entries: Sequence[BatchEntry], features: Features) -> Features:
        self._open_batch(entries)
        for entry in entries:
            self._batch.add(entry)
        return np.ascontiguousarray(features, np.float32)
