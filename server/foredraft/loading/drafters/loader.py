"""What each kind of drafter is given at a load."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import RecipeOptions
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.output_rows import OutputRows
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.fit.budget import Footprint
from foredraft.loading.fit.layout import Layout
from foredraft.loading.measure.records import Disturbance
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.learned.store import Budget, Source


@dataclass(frozen=True)
class LoadContext:
    # Where the draft goes.
    layout: Layout
    paged: bool
    target: LlamaRunner
    kv_cache: KvCache
    # Names the kernels, the threads and the rest that a pass's cost depends on.
    setup: str
    # What other programs have taken of the machine since the load began.
    watch: Disturbance
    # A loader adds a sentence for each thing that runs worse than planned.
    notes: list[str]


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

    def feature_buffers(
        self, model: LlamaModel, layout: Layout, target: LlamaRunner, homes: Sequence[str]
    ) -> list[Footprint]:
        """What the target takes beyond its dry run, to supply the features that this reads.
        `homes` names the device of each of its layers, the output layer last."""
        return []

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


def learning_source(
    spec: ModelSpec,
    vocabulary: LlamaVocabulary,
    budget: Budget | None = None,
    max_learners: int = Source.max_learners,
) -> Source:
    """What is learned holds pieces of answers, so it is kept with the conversations."""
    folder = None
    if spec.cache_folder and spec.recipe.recipe_options.cache_disk_mb != 0:
        folder = conversations_folder(spec.cache_folder, spec.main_path) / "learned"
    layer = OutputRows(spec.main_path)
    pieces = hashlib.sha256(b"\0".join(vocabulary.pieces)).hexdigest()
    identity = f"{vocabulary.architecture} {layer.width} {pieces}"
    size = min(vocabulary.size, layer.size)
    head_start = spec.head_start if max_learners else None
    return Source(size, layer, identity, folder, head_start, budget, max_learners)
