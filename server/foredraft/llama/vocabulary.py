"""A GGUF's tokenizer, which loads without the weights."""

import ctypes
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import llama_cpp

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.vocabulary import InfillTokens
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

    def setting(self, name: str) -> str:
        """One of the architecture's own keys, such as expert_count. Empty where it is absent."""
        return self.metadata(f"{self.architecture}.{name}") or ""

    @property
    def chat_template(self) -> str | None:
        return self.metadata("tokenizer.chat_template")

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture") or ""

    @property
    def trained_context(self) -> int:
        # A vocabulary-only load skips the hyperparameters, so this reads the metadata.
        return int(self.setting("context_length") or 0)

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
            pieces.append(buffer.raw[:length])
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

    def read_tables(self) -> None:
        """Takes a call for each token, which would otherwise fall on their first use."""
        _ = self.pieces, self.control_tokens, self.end_tokens

    @property
    def infill_tokens(self) -> InfillTokens | None:
        """None unless the model was trained to fill in the middle."""
        prefix = self._optional(llama_cpp.llama_vocab_fim_pre(self._vocab))
        suffix = self._optional(llama_cpp.llama_vocab_fim_suf(self._vocab))
        middle = self._optional(llama_cpp.llama_vocab_fim_mid(self._vocab))
        if prefix is None or suffix is None or middle is None:
            return None
        repository = self._optional(llama_cpp.llama_vocab_fim_rep(self._vocab))
        file = self._optional(llama_cpp.llama_vocab_fim_sep(self._vocab))
        return InfillTokens(prefix, suffix, middle, repository, file)

    @cached_property
    def opening(self) -> tuple[int, ...]:
        """What the tokenizer puts before a whole text."""
        return (self.bos,) if self.adds_bos and self.bos is not None else ()

    @cached_property
    def closing(self) -> tuple[int, ...]:
        """What the tokenizer puts after a whole text: BERT's [SEP], or the end token."""
        if llama_cpp.llama_vocab_type(self._vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
            token = self._optional(llama_cpp.llama_vocab_sep(self._vocab))
            return () if token is None else (token,)
        adds_eos = llama_cpp.llama_vocab_get_add_eos(self._vocab)
        return (self.eos,) if adds_eos and self.eos is not None else ()

    @cached_property
    def separator(self) -> tuple[int, ...]:
        """What stands between the two texts of a pair: BERT's [SEP], or RoBERTa's </s></s>."""
        if llama_cpp.llama_vocab_type(self._vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
            return self.closing
        token = self._optional(llama_cpp.llama_vocab_sep(self._vocab))
        adds = llama_cpp.llama_vocab_get_add_sep(self._vocab)
        return (*self.closing, token) if adds and token is not None else self.closing

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens are spelled out."""
        pieces = self.pieces
        return b"".join([pieces[token] for token in tokens]).decode(errors="replace")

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
