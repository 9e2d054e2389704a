"""A vocabulary in the form that llguidance needs."""

from functools import cached_property
from weakref import WeakKeyDictionary, proxy

from llguidance import LLTokenizer, TokenizerWrapper

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.vocabulary import Vocabulary

_BUILT: WeakKeyDictionary[Vocabulary, LLTokenizer] = WeakKeyDictionary()


def tokenizer_for(vocabulary: Vocabulary, param: str) -> LLTokenizer:
    """Built once for each vocabulary."""
    if vocabulary not in _BUILT:
        if not vocabulary.end_tokens:
            raise InvalidRequestError(f"This model has no end token, which {param} needs.", param)
        wrapper = TokenizerWrapper(_Encoder(vocabulary))
        _BUILT[vocabulary] = LLTokenizer(wrapper, eos_token=sorted(vocabulary.end_tokens))
    return _BUILT[vocabulary]


class _Encoder:
    """The attributes are those that `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary: Vocabulary = proxy(vocabulary)
        self.tokens = vocabulary.pieces
        self.bos_token_id = vocabulary.bos
        self.eos_token_id = min(vocabulary.end_tokens)
        self.special_token_ids = sorted(
            {*vocabulary.control_tokens.values(), *vocabulary.end_tokens}
        )

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, as the model would write it in mid-sentence."""
        # SentencePiece puts a space before a text. After a line break it does not.
        for lead in ("", "\n"):
            tokens = self._vocabulary.encode(lead + text.decode(errors="replace"))
            length = 0
            for start in reversed(range(len(tokens))):
                length += len(self.tokens[tokens[start]])
                if length == len(text) and self._spells(tokens[start:], text):
                    return tokens[start:]
        return self._longest_first(text)

    def _spells(self, tokens: list[int], text: bytes) -> bool:
        spelled = b"".join(self.tokens[token] for token in tokens)
        return spelled == text and self._special.isdisjoint(tokens)

    def _longest_first(self, text: bytes) -> list[int]:
        tokens = []
        while text:
            lengths = range(min(len(text), 64), 0, -1)
            length = next((length for length in lengths if text[:length] in self._ids), 0)
            if not length:
                break
            tokens.append(self._ids[text[:length]])
            text = text[length:]
        return tokens

    @cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(self.special_token_ids)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: id_ for id_, piece in enumerate(self.tokens) if id_ not in self._special}
