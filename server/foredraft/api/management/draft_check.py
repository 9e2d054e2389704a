"""Says whether a GGUF can draft for a model, before any weights are loaded."""

import functools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foredraft.catalog.gguf_header import read_header
from foredraft.contracts.errors import ModelLoadError
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.process import child_environment

# A trained head borrows the target's vocabulary, and only a load can tell whether it fits.
_HEAD_ARCHITECTURES = ("eagle3", "dflash", "medusa", "gemma4-assistant")
_SECONDS = 300
# Two vocabularies would stay in the server's memory, and llama.cpp aborts on some tokenizers.
_COMPARISON = """
import pathlib, sys
from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.speculation.vocabulary_check import check_same_vocabulary
target, draft = map(pathlib.Path, sys.argv[1:])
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
    try:
        comparison = subprocess.run(
            [sys.executable, "-P", "-c", _COMPARISON, str(target), str(draft)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=child_environment(),
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelLoadError(f"Cannot read the tokenizer of {draft.name}: {error}") from error
    if comparison.returncode:
        log = comparison.stderr.decode(errors="replace").splitlines()
        ending = describe_exit(comparison.returncode, log)
        raise ModelLoadError(f"Cannot use the tokenizer of {draft.name}: its reader {ending}")
    return comparison.stdout.decode(errors="replace")
