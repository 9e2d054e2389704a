"""A byte-level BPE tokenizer of 320 tokens with a ChatML template, for generated models."""

from gguf import TokenType

SIZE = 320
# All that a generated model says of its own accord. Each is a token, with a space before it.
WORDS = [consonant + vowel for consonant in "bdfgkl" for vowel in "aeio"]
_CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>")
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_spellings():
    """Byte-level BPE writes each byte that does not print as a letter from U+0100 on."""
    unprintable = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    return [chr(256 + unprintable.index(b)) if b in unprintable else chr(b) for b in range(256)]


_SPACE = byte_spellings()[32]
_MERGES = [(_SPACE, consonant) for consonant in dict.fromkeys(word[0] for word in WORDS)]
_MERGES += [(_SPACE + word[0], word[1]) for word in WORDS]
_TOKENS = [*byte_spellings(), *(left + right for left, right in _MERGES), *_CONTROL]

WORD_IDS = [_TOKENS.index(_SPACE + word) for word in WORDS]
END, MASK = _TOKENS.index("<|im_end|>"), _TOKENS.index("<|mask|>")


def write_vocabulary(writer, size=SIZE):
    padding = [f"[PAD{token}]" for token in range(len(_TOKENS), size)]
    kinds = [TokenType.CONTROL if token in _CONTROL else TokenType.NORMAL for token in _TOKENS]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*_TOKENS, *padding])
    writer.add_token_types([*kinds, *[TokenType.UNUSED] * len(padding)])
    writer.add_token_merges([" ".join(merge) for merge in _MERGES])
    writer.add_bos_token_id(_TOKENS.index("<|endoftext|>"))
    writer.add_eos_token_id(END)
    writer.add_mask_token_id(MASK)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)
