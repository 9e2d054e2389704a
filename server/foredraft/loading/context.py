"""What the loader of a drafter with weights is given, and what it does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import RecipeOptions
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.layout import Layout
from foredraft.speculation.drafter import Drafter


@dataclass(frozen=True)
class LoadContext:
    # Where the draft goes.
    layout: Layout
    paged: bool
    target: LlamaRunner
    kv_cache: KvCache
    # Names the kernels, the threads and the rest that a pass's cost depends on.
    setup: str


class WeightsLoader(ABC):
    """Loads one GGUF as the drafter `name`. For MTP layers inside the main GGUF, that one."""

    # Whether llama.cpp runs it. If not, it takes its file's size of the host's memory.
    runs_in_llama = True
    load_mtp = False

    def __init__(self, name: str, path: Path, spec: ModelSpec) -> None:
        self.name, self.path, self.spec = name, path, spec
        self.in_main_file = self.load_mtp and path == spec.main_path

    @abstractmethod
    def check(self, model: LlamaModel | None, target: LlamaModel, *, static: bool) -> None:
        """Raises `ModelLoadError` unless it can draft for the target. Both are dry runs, and
        `model` is None unless it is a model of its own."""

    def open_context(self, model: LlamaModel, layout: Layout, target: LlamaRunner) -> LlamaRunner:
        """For a dry run or a real one, if llama.cpp runs it."""
        raise NotImplementedError

    def notes(self, context_size: int) -> list[str]:
        """A sentence for each thing that will run worse than the recipe asked."""
        return []

    @abstractmethod
    def load(self, context: LoadContext) -> Drafter: ...

    def _load_model(self, context: LoadContext) -> LlamaModel:
        options, layout = self.spec.recipe.recipe_options, context.layout
        return LlamaModel(
            self.path,
            layout.devices,
            layout.gpu_layers,
            split=layout.split,
            # The RoPE settings are the target's alone.
            options=RecipeOptions(mmap=options.mmap, mlock=options.mlock),
            paged=context.paged,
            load_mtp=self.load_mtp,
        )
