"""What a load may give an engine beside its model."""

from dataclasses import dataclass

from foredraft.contracts.cell_layout import CellLayout
from foredraft.contracts.images import ImageEncoder
from foredraft.kv_cache.disk import DiskStore


@dataclass(frozen=True)
class Equipment:
    layout: CellLayout | None = None
    disk: DiskStore | None = None
    image_encoder: ImageEncoder | None = None
    # The GGUF says that these are never to be sampled.
    suppressed_tokens: tuple[int, ...] = ()
