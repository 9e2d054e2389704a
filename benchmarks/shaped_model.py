"""Writes a model with the layers of Qwen3.5-35B-A3B and an MTP head, from nothing but a seed.

    python -m benchmarks.shaped_model OUT.gguf [--layers 8] [--acceptance 0.85]

A pass costs what the real layers cost, and the text means nothing: the model recites `RECITED`,
starting after the prompt's last word. Its head's acceptance is built in. Experts are chosen at
random, and one head beside 8 layers costs five times the share that it does beside the real 40.

Half of a word's embedding is its code, which the output layer answers with the next word. The other
half is what the head takes the word for: a blend of its code and another word's. The layers between
add too little to change either.
"""

import argparse
import itertools
import string
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from foredraft.llama.kernels.graph import encode
from tests.support.real_shapes import qwen_hybrid
from tests.support.tiny_vocabulary import byte_spellings

# As 8 layers are a fifth of the real model's, so is this of its vocabulary.
TOKENS, WIDTH = 49152, 2048
HALF = WIDTH // 2
# The logit of the next word, which leaves the others no probability to speak of.
LEAD = 24
# The matrices that write to the residual stream, and their scale.
WRITERS, FAINT = ("attn_output", "ssm_out", "ffn_down"), 0.01

_BYTES, _CONTROL = byte_spellings(), ["<|endoftext|>"]
_SPELLINGS = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
# Each is a token, with a space before it. Its id is its index after the bytes'.
WORDS = [
    "".join(letters)
    for letters in itertools.islice(
        itertools.chain.from_iterable(_SPELLINGS), TOKENS - len(_BYTES) - len(_CONTROL)
    )
]
# Low ids, as real text mostly has.
_ORDER = np.random.default_rng(0).permutation(6000)
RECITED = [WORDS[index] for index in _ORDER]
UNRECITED = WORDS[len(RECITED) :]


def write_vocabulary(writer, _size):
    space = _BYTES[ord(" ")]
    tokens = [*_BYTES, *(space + word for word in WORDS)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + _CONTROL)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{space}{word[:-1]} {word[-1]}" for word in WORDS])
    writer.add_bos_token_id(len(tokens))
    writer.add_eos_token_id(len(tokens))
    writer.add_add_bos_token(False)
    # Nothing follows the last word of a chat, so the recital starts from it.
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def recital(random, acceptance):
    """The embeddings, the output layer and the head's projection."""
    ids = _ORDER + len(_BYTES)
    embeddings = random.integers(0, 2, (TOKENS, WIDTH), np.int8) * np.float32(2) - 1
    codes = embeddings[ids, :HALF]
    output = np.zeros_like(embeddings)
    output[np.roll(ids, -1), :HALF] = codes * (LEAD / HALF)
    # The head's choice is right as often as its probability says, as a trained head's is.
    sureness = 0.5 + 0.499 * random.beta(2 * acceptance - 1, 2 - 2 * acceptance, len(ids))
    side = np.where(random.random(len(ids)) < sureness, 1, -1)
    tilt = (side * np.log(sureness / (1 - sureness)) / (2 * LEAD))[:, None]
    decoys = np.roll(codes, len(ids) // 2, axis=0)
    embeddings[ids, HALF:] = (codes * (1 + tilt) + decoys * (1 - tilt)) / np.sqrt(2)
    projection = np.zeros((WIDTH, 2 * WIDTH), np.float32)
    projection[:HALF, HALF:WIDTH] = np.eye(HALF)
    return {"token_embd": embeddings, "output": output, "eh_proj": projection}


def fill(tensor, random, chosen):
    role, shape = tensor.name.removesuffix(".weight").rpartition(".")[2], tensor.data.shape
    kind, inputs = tensor.tensor_type, int(tensor.shape[0])
    scale = np.float32((FAINT if role.startswith(WRITERS) else 1) / np.sqrt(inputs))
    if role in chosen:
        tensor.data[:] = encode(chosen[role], kind)
    elif role.endswith("norm"):
        tensor.data[:] = 1
    elif role == "ssm_a":
        tensor.data[:] = -0.1
    elif kind == Type.F32:
        tensor.data[:] = random.standard_normal(shape, np.float32) * scale
    else:
        # Encoding every row would take minutes.
        rows = encode(random.standard_normal((512, inputs), np.float32) * scale, kind)
        tensor.data[:] = rows[random.integers(len(rows), size=shape[:-1])]


def write_model(path, layers=8, acceptance=0.85):
    experts = (Type.Q4_K,) * 3
    shapes = qwen_hybrid("qwen35moe", layers, WIDTH, TOKENS, 2, Type.Q8_0, experts, mtp=True)
    shapes.write(path, write_vocabulary)
    random = np.random.default_rng(1)
    chosen = recital(random, acceptance)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        fill(tensor, random, chosen)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, choices=range(4, 41, 4), default=8)
    parser.add_argument("--acceptance", type=float, default=0.85, help="over 0.5, and under 1")
    options = parser.parse_args()
    if not 0.5 < options.acceptance < 1:
        parser.error("--acceptance must be over 0.5, and under 1.")
    write_model(options.out, options.layers, options.acceptance)


if __name__ == "__main__":
    main()
