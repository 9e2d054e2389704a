"""The context of a trained head, whose rows take a target's features."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import BatchEntry, Features, Logits
from foredraft.llama import library
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner


def target_layers(model: LlamaModel) -> list[int]:
    """The target's layers whose inputs an EAGLE-3 or DFlash head was trained on."""
    count = llama_cpp.llama_model_target_layer_ids_n(model.native)
    layers = llama_cpp.llama_model_target_layer_ids(model.native)
    return [layers[index] for index in range(count)] if layers else []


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

    def set_causal(self, causal: bool) -> None:
        llama_cpp.llama_set_causal_attn(self.native, causal)

    def decode_pairs(self, entries: Sequence[BatchEntry], features: Features) -> Logits:
        """A pass in which each token comes with a row of `features`."""
        features = self._fill(entries, features)
        self._run(self._batch.with_features(features, tokens=True))
        return self._logits(entries)

    def inject(self, entries: Sequence[BatchEntry], features: Features) -> None:
        """Turns `features` into cells. The entries give only their places."""
        features = self._fill(entries, features)
        self._run(self._batch.with_features(features, tokens=False))
        self._logits(entries)

    def encode(self, features: Features) -> Features:
        """Fuses the auxiliary hidden states into rows as wide as the head."""
        # The encoder writes no cells, but llama.cpp still checks that the positions follow on.
        features = self._fill([BatchEntry(0, self.held(0), [0] * len(features))], features)
        batch = self._batch.with_features(features, tokens=False)
        # The encoder outputs every row, and complains unless each is marked so or none is.
        batch.logits = None  # type: ignore[assignment]
        if status := llama_cpp.llama_encode(self.native, batch):
            raise ModelFailedError(
                f"llama.cpp failed to encode ({status}): {library.take_errors()}"
            )
        return self.hidden(len(features))

    def hidden(self, outputs: int) -> Features:
        """A copy of the head's own hidden state at the last pass's outputs."""
        buffer = llama_cpp.llama_get_embeddings_nextn(self.native)
        return library.floats(buffer, outputs, self.model.hidden_width).copy()

    def _fill(self, entries: Sequence[BatchEntry], features: Features) -> Features:
        self._open_batch(entries)
        for entry in entries:
            self._batch.add(entry)
        return np.ascontiguousarray(features, np.float32)
