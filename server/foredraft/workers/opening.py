"""Opens a model's tokenizer in the server's own process, without putting that process at risk."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from foredraft.catalog.gguf_header import read_header
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.process import child_environment

_TRIAL_SECONDS = 300
_TRIAL = """
import contextlib, pathlib, sys
from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.vocabulary import LlamaVocabulary
with contextlib.suppress(ModelLoadError):
    LlamaVocabulary.open(pathlib.Path(sys.argv[1])).encode("Hello, world")
"""


@dataclass(frozen=True, eq=False)
class OpenModel:
    """Enough to turn a request into tokens, whether or not the weights are loaded."""

    spec: ModelSpec
    vocabulary: LlamaVocabulary
    # Tells this file from one that later takes its place.
    stamp: tuple[Path, int, int]

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe

    @property
    def name(self) -> str:
        return self.recipe.model_name


def open_model(spec: ModelSpec, known: list[OpenModel]) -> OpenModel:
    """Blocks. It shares the vocabulary of a `known` model that has the same file."""
    read_header(spec.main_path)
    if spec.draft_path is not None:
        read_header(spec.draft_path)
    status = spec.main_path.stat()
    stamp = (spec.main_path, status.st_size, status.st_mtime_ns)
    for model in known:
        if model.stamp == stamp:
            return model if model.spec == spec else OpenModel(spec, model.vocabulary, stamp)
    _try_elsewhere(spec.main_path)
    vocabulary = LlamaVocabulary.open(spec.main_path)
    # These are computed on first use, which would otherwise fall on the event loop.
    _ = vocabulary.pieces, vocabulary.control_tokens
    return OpenModel(spec, vocabulary, stamp)


def _try_elsewhere(path: Path) -> None:
    """llama.cpp aborts on some tokenizers whose file has a sound header."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL, str(path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=child_environment(),
            timeout=_TRIAL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelLoadError(f"Cannot read the tokenizer of {path}: {error}") from error
    if trial.returncode:
        ending = describe_exit(trial.returncode, trial.stderr.decode(errors="replace").splitlines())
        raise ModelLoadError(f"Cannot use the tokenizer of {path}: the process reading it {ending}")
