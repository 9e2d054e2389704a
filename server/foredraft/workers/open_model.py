"""Opens a model's tokenizer in the server's own process, without putting that process at risk."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from foredraft.children.child import run_in_child
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, Task
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.workers.identity import FileIdentity, identify
from foredraft.workers.process.prompts import PromptProcess


@dataclass(frozen=True, eq=False)
class OpenModel:
    """Enough to turn a request into tokens, whether or not the weights are loaded."""

    spec: ModelSpec
    vocabulary: LlamaVocabulary
    # As they were when the vocabulary was read from the first of them.
    files: tuple[FileIdentity, ...]
    # The recipe as it was given. The spec's has the GGUF's own defaults laid under it.
    given: Recipe
    prompts: PromptProcess

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe

    @property
    def name(self) -> str:
        return self.recipe.model_name

    @property
    def task(self) -> Task:
        return self.recipe.recipe_options.task

    @property
    def changed_on_disk(self) -> bool:
        return any(file.changed for file in self.files)

    @property
    def overwritten(self) -> bool:
        return any(file.overwritten for file in self.files)


def open_model(spec: ModelSpec, known: list[OpenModel], given: Recipe | None = None) -> OpenModel:
    """Blocks. It shares the vocabulary and the prompt process of a `known` model where it can."""
    files, given = identify(spec), given or spec.recipe
    for model in known:
        if (model.spec, model.files, model.given) == (spec, files, given):
            return model
    for file in files:
        read_header(file.path)
    prompts = PromptProcess(spec, files[0])
    prompts = next((each.prompts for each in known if each.prompts.key == prompts.key), prompts)
    for model in known:
        if model.files[0] == files[0]:
            return OpenModel(spec, model.vocabulary, files, given, prompts)
    _check_tokenizer(files[0])
    _check_unchanged(files[0])
    vocabulary = LlamaVocabulary.open(spec.main_path)
    _check_unchanged(files[0])
    # Their first use could be on the event loop.
    vocabulary.read_tables()
    return OpenModel(spec, vocabulary, files, given, prompts)


@lru_cache(maxsize=256)
def _check_tokenizer(file: FileIdentity) -> None:
    run_in_child(f"read the tokenizer of {file.path}", _try_tokenizer, file.path)


def _try_tokenizer(path: Path) -> None:
    """llama.cpp aborts on some tokenizers whose header is sound."""
    LlamaVocabulary.open(path).encode("Hello, world")


def _check_unchanged(file: FileIdentity) -> None:
    if file.changed:
        raise ModelLoadError(f"{file.path} changed while it was being read. Try again.")
