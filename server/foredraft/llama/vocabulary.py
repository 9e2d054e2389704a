"""A GGUF's tokenizer, which loads without the weights."""

import ctypes
import weakref
from functools import cached_property
from pathlib import Path

import llama_cpp

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama import library

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class LlamaVocabulary:
    """Safe to use from several threads; `encode` releases the GIL."""

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        self._model = model
        vocab = llama_cpp.llama_model_get_vocab(model)
        if vocab is None:
            raise ModelLoadError("The model has no vocabulary.")
        self._vocab = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos = self._optional(llama_cpp.llama_vocab_bos(vocab))
        self.eos = self._optional(llama_cpp.llama_vocab_eos(vocab))
        self.adds_bos = self.bos is not None and bool(llama_cpp.llama_vocab_get_add_bos(vocab))

    @classmethod
    def open(cls, path: Path) -> "LlamaVocabulary":
        library.initialize()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        # An empty device list keeps this process off the GPU.
        no_devices = (ctypes.c_void_p * 1)()
        params.devices = ctypes.addressof(no_devices)
        model = library.load_model(path, params)
        vocabulary = cls(model)
        weakref.finalize(vocabulary, llama_cpp.llama_model_free, model).atexit = False
        return vocabulary

    def metadata(self, key: str) -> str | None:
        """A scalar of the GGUF's metadata, as text."""
        length = llama_cpp.llama_model_meta_val_str(self._model, key.encode(), None, 0)
        if length < 0:
            return None
        buffer = ctypes.create_string_buffer(length + 1)
        llama_cpp.llama_model_meta_val_str(self._model, key.encode(), buffer, length + 1)
        return buffer.raw[:length].decode(errors="replace")

    @property
    def chat_template(self) -> str | None:
        return self.metadata("tokenizer.chat_template")

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture") or ""

    @property
    def trained_context(self) -> int:
        # A vocabulary-only load skips the hyperparameters, so this reads the metadata.
        return int(self.metadata(f"{self.architecture}.context_length") or 0)

    @cached_property
    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(256)
        pieces = []
        for token in range(self.size):
            length = llama_cpp.llama_token_to_piece(
                self._vocab, token, buffer, len(buffer), 0, True
            )
            if length < 0:
                buffer = ctypes.create_string_buffer(-length)
                length = llama_cpp.llama_token_to_piece(
                    self._vocab, token, buffer, -length, 0, True
                )
            pieces.append(ctypes.string_at(buffer, length))
        return pieces

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        return {
            piece.decode(errors="replace"): token
            for token, piece in enumerate(self.pieces)
            if piece and llama_cpp.llama_vocab_get_attr(self._vocab, token) & _CONTROL
        }

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(self._vocab, token)
        )

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        # JSON can carry half of a surrogate pair, which UTF-8 cannot.
        data = text.encode(errors="replace")
        capacity = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), tokens, capacity, False, special
            )
            if count >= 0:
                return tokens[:count]
            capacity = -count

    def _optional(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None
