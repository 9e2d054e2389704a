"""What the engine needs of an image projector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from foredraft.contracts.requests import Image
from foredraft.contracts.runner import Embeddings


@dataclass(frozen=True)
class ImageChunk:
    """An image, or one tile of it, as the model reads it."""

    image: Image
    # Its place among the image's parts.
    index: int
    # Of the picture, the projector, the cache salt and the index.
    digest: int
    cells: int
    positions: int
    causal: bool


class ImageEncoder(Protocol):
    def split(self, image: Image, salt: str) -> Sequence[Sequence[int] | ImageChunk]:
        """The image's chunks, with the tokens around them. Nothing is encoded yet, and any thread
        may call it. Raises `InvalidRequestError`."""

    def encode(self, chunk: ImageChunk, position: int) -> Embeddings:
        """For a chunk that starts at this position. Raises `ModelFailedError`."""
