"""What the learned drafter needs of a model, of memory and of the disk."""

import hashlib

from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.model import ModelSpec
from foredraft.llama.heads.output_rows import OutputRows
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.speculation.learning.store import Budget, Source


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
