"""Says whether a GGUF can draft for a model, before any weights are loaded."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.workers.tokenizer_process import run_on_tokenizer

# A trained head borrows the target's vocabulary, and only a load can tell whether it fits.
_HEAD_ARCHITECTURES = ("eagle3", "dflash", "medusa", "gemma4-assistant")
# Two vocabularies would stay in the server's memory, and llama.cpp aborts on some tokenizers.
_COMPARISON = """
import pathlib, sys
from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.speculation.vocabulary_check import check_same_vocabulary
draft, target = map(pathlib.Path, sys.argv[1:])
try:
    check_same_vocabulary(LlamaVocabulary.open(target), LlamaVocabulary.open(draft), draft.name)
except ModelLoadError as error:
    sys.stdout.buffer.write(str(error).encode(errors="replace"))
"""


@dataclass(frozen=True)
class DraftVerdict:
    verdict: Literal["compatible", "incompatible", "head", "not_downloaded", "unchecked"]
    message: str


def check_draft(target: Path, draft: Path) -> DraftVerdict:
    """Blocks for about a second."""
    try:
        architecture = read_header(draft).architecture
        if architecture in _HEAD_ARCHITECTURES:
            message = f"A trained {architecture} head. Its fit is checked when the model loads."
            return DraftVerdict("head", message)
        mismatch = _mismatch(target, draft, (target.stat().st_mtime_ns, draft.stat().st_mtime_ns))
    except ModelLoadError as error:
        mismatch = str(error)
    if mismatch:
        return DraftVerdict("incompatible", mismatch)
    return DraftVerdict("compatible", "It shares the model's vocabulary.")


@functools.lru_cache(maxsize=32)
def _mismatch(target: Path, draft: Path, _versions: tuple[int, int]) -> str:
    return run_on_tokenizer(_COMPARISON, draft, target)
