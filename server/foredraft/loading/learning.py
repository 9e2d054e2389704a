"""What the learned drafter needs of a model and of the disk."""

import hashlib

from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.model import ModelSpec
from foredraft.llama.output_rows import OutputRows
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.speculation.learning.store import Source


def learning_source(spec: ModelSpec, vocabulary: LlamaVocabulary) -> Source:
    """What is learned holds pieces of answers, so it is kept with the conversations."""
    folder = None
    if spec.cache_folder and spec.recipe.recipe_options.cache_disk_mb != 0:
        folder = conversations_folder(spec.cache_folder, spec.main_path) / "learned"
    layer = OutputRows(spec.main_path)
    pieces = hashlib.sha256(b"\0".join(vocabulary.pieces)).hexdigest()
    identity = f"{vocabulary.architecture} {layer.width} {pieces}"
    return Source(min(vocabulary.size, layer.size), layer, identity, folder, spec.head_start)
