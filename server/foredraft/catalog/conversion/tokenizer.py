"""From tokenizer.json to llama.cpp's vocabulary. A tokenizer that it cannot match is refused."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gguf import GGUFWriter, SpecialVocab, TokenType

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp splits words by a rule that it knows by name.
# (the splitting steps, whether a word in the vocabulary skips the merges): that name
_SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _REST,), False): "smaug-bpe",
    ((_CONTRACTIONS + r"\p{N}" + _REST,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


class Tokenizer(Protocol):
    def write(self, writer: GGUFWriter, folder: Path) -> None:
        """`folder` has the files that name the special tokens and hold the chat template."""


def tokenizer_of(document: dict[str, Any], size: int) -> Tokenizer:
    """`size` is the embedding's row count, which may be padded past the last token."""
    model = document["model"]
    kind = model.get("type", "WordPiece" if "max_input_chars_per_word" in model else "BPE")
    if kind == "WordPiece":
        return _WordPiece.from_document(document, size)
    if kind == "BPE":
        return _Bpe.from_document(document, size)
    raise ValueError(f"its tokenizer is {kind}, not BPE or WordPiece")


@dataclass(frozen=True)
class _WordPiece:
    tokens: list[str]
    types: list[TokenType]
    lowercase: bool
    strip_accents: bool

    @classmethod
    def from_document(cls, document: dict[str, Any], size: int) -> "_WordPiece":
        steps = _steps(document.get("normalizer")) + _steps(document.get("pre_tokenizer"))
        if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
            raise ValueError("its tokenizer does not split words as BERT's does")
        tokens, types = _vocabulary(document, size)
        # llama.cpp marks the piece that starts a word, where WordPiece marks the others.
        inside = document["model"].get("continuing_subword_prefix", "##")
        for index, (text, kind) in enumerate(zip(tokens, types, strict=True)):
            if kind != TokenType.CONTROL:
                tokens[index] = text.removeprefix(inside) if text.startswith(inside) else f"▁{text}"
        lowercase, strip_accents = steps[0].get("lowercase", True), steps[0].get("strip_accents")
        return cls(tokens, types, lowercase, lowercase if strip_accents is None else strip_accents)

    def write(self, writer: GGUFWriter, folder: Path) -> None:
        writer.add_tokenizer_model("bert")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", self.lowercase)
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", self.strip_accents)
        special = SpecialVocab(folder, n_vocab=len(self.tokens))
        # GGUF has no key for [CLS], which it stores as the BOS token.
        special.special_token_ids.pop("cls", None)
        special.add_to_gguf(writer, quiet=True)


@dataclass(frozen=True)
class _Bpe:
    """Byte-level BPE has a `splitter`. SentencePiece has `scores` instead."""

    tokens: list[str]
    types: list[TokenType]
    splitter: str | None = None
    scores: list[float] | None = None
    space_prefix: bool = False

    @classmethod
    def from_document(cls, document: dict[str, Any], size: int) -> "_Bpe":
        model = document["model"]
        tokens, types = _vocabulary(document, size)
        steps = _steps(document.get("normalizer")) + _steps(document.get("pre_tokenizer"))
        if not model.get("byte_fallback"):
            return cls(tokens, types, splitter=_splitter(steps, bool(model.get("ignore_merges"))))
        scores = _scores(tokens, model["merges"])
        return cls(tokens, types, scores=scores, space_prefix=_adds_space(steps))

    def write(self, writer: GGUFWriter, folder: Path) -> None:
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_add_space_prefix(self.space_prefix)
        if self.scores is not None:
            writer.add_token_scores(self.scores)
        special = SpecialVocab(folder, load_merges=self.scores is None, n_vocab=len(self.tokens))
        if self.splitter:
            special.add_special_token.setdefault("bos", False)
        special.add_to_gguf(writer, quiet=True)


def _vocabulary(document: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model = document["model"]
    known = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for added in document.get("added_tokens") or ():
        text = added["content"]
        # Some repositories forget to mark their chat markers as special.
        if added.get("special") or re.fullmatch(r"<[|｜].+[|｜]>", text):
            known[added["id"]] = text, TokenType.CONTROL
        else:
            known[added["id"]] = text.replace("▁", " "), TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        for index, (text, _) in known.items():
            if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
                known[index] = text, TokenType.BYTE
            elif text == model.get("unk_token"):
                known[index] = text, TokenType.UNKNOWN
    if max(known) >= size:
        raise ValueError(f"its tokenizer has {max(known) + 1} tokens and its weights only {size}")
    rows = [known.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or ()
    return [step for part in inner for step in _steps(part)]


def _splitter(steps: list[dict[str, Any]], ignore_merges: bool) -> str:
    rules = []
    for step in steps:
        match step:
            # llama.cpp does not normalise, and typed text is nearly always composed already.
            case {"type": "NFC"} | {"type": "ByteLevel", "use_regex": False}:
                pass
            case {"type": "ByteLevel", "add_prefix_space": False}:
                rules.append("gpt-2")
            case {"type": "Digits", "individual_digits": True}:
                rules.append("digits")
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                rules.append(pattern)
            case _:
                raise ValueError(f"its tokenizer has a {step['type']} step that is not supported")
    if (tuple(rules), ignore_merges) not in _SPLITTERS:
        raise ValueError("its tokenizer splits words by a rule that is not supported")
    return _SPLITTERS[tuple(rules), ignore_merges]


def _adds_space(steps: list[dict[str, Any]]) -> bool:
    adds = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds = True
            case {"type": "Metaspace", "replacement": "▁"}:
                default = "always" if step.get("add_prefix_space", True) else "never"
                adds = adds or step.get("prepend_scheme", default) != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case _:
                raise ValueError(f"its tokenizer has a {step['type']} step that is not supported")
    return adds


def _scores(tokens: list[str], merges: list[str | list[str]]) -> list[float]:
    """SentencePiece makes the best-scored token first, so a merge's rank gives its score."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]
