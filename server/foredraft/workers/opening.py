"""Opens a model's tokenizer in the server's own process, without putting that process at risk."""

from dataclasses import dataclass
from pathlib import Path

from foredraft.catalog.gguf_header import read_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.workers.tokenizer_process import run_on_tokenizer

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
    run_on_tokenizer(_TRIAL, spec.main_path)
    vocabulary = LlamaVocabulary.open(spec.main_path)
    # These are computed on first use, which would otherwise fall on the event loop.
    _ = vocabulary.pieces, vocabulary.control_tokens
    return OpenModel(spec, vocabulary, stamp)
