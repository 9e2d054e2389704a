"""A small vocabulary, and shorthand for samplers over it."""

import numpy as np

from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.sampling.sampler import Sampler

WORDS = [b"</", b"think", b">{", b">!", b"</think>", b"true", b'{"']
CONTROLS = [b"<|end|>", b"<|stop|>", b"<|call|>", b"<|answer|>"]


class ByteVocabulary:
    """Every byte, some longer pieces, four control tokens of which two end, then filler."""

    bos = None
    adds_bos = False

    def __init__(self, size=0):
        self.pieces = [bytes([byte]) for byte in range(256)] + WORDS + CONTROLS
        self.control_tokens = {piece.decode(): self.pieces.index(piece) for piece in CONTROLS}
        self.eos = self.control_tokens["<|end|>"]
        self.end_tokens = frozenset({self.eos, self.eos + 1})
        self.pieces += [b"w%d" % token for token in range(len(self.pieces), size)]

    def encode(self, text, *, special=False):
        return list(text.encode())


VOCABULARY = ByteVocabulary()
SIZE = len(VOCABULARY.pieces)


def ids(*pieces):
    """A piece of the vocabulary is one token, and any other text is spelled in bytes."""
    known = VOCABULARY.pieces
    encoded = [piece.encode() for piece in pieces]
    return [t for piece in encoded for t in ([known.index(piece)] if piece in known else piece)]


def sampler(*, vocabulary=VOCABULARY, choice=0, prompt=(1,), request=None, **sampling):
    config = SamplingConfig(**{"seed": 1, **sampling})
    return Sampler(GenerationRequest("test", prompt, config, **request or {}), choice, vocabulary)


def row_of(logits, rest=-np.inf):
    row = np.full(SIZE, rest, dtype=np.float32)
    row[list(logits)] = list(logits.values())
    row.flags.writeable = False
    return row


def favouring(token):
    return row_of({token: 50.0}, rest=0.0)


def random_rows(count, size=SIZE, spread=2.0, seed=0):
    rows = np.random.default_rng(seed).normal(0, spread, (count, size)).astype(np.float32)
    rows.flags.writeable = False
    return rows


def sample_all(live, rows):
    return [live.sample(row).token for row in rows]
