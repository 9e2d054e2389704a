"""A request's prompt as the model reads it: with each image's cells in its place."""

from dataclasses import dataclass, field

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.images import ImageChunk, ImageEncoder
from foredraft.contracts.requests import GenerationRequest
from foredraft.kv_cache.tokens import image_cells

# What drafters read in an image's place.
_FILLER = 0


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    boundaries: tuple[int, ...] = ()
    last_user_end: int | None = None
    # By the index of their first cell.
    images: dict[int, ImageChunk] = field(default_factory=dict)

    def with_image_cells(self, tokens: list[int]) -> list[int]:
        """Tokens that start with the prompt's, as the cache knows them."""
        if self.images:
            tokens = tokens.copy()
        for start, chunk in self.images.items():
            tokens[start : start + chunk.cells] = image_cells(
                chunk.digest, chunk.cells, chunk.positions
            )
        return tokens


def expand(request: GenerationRequest, encoder: ImageEncoder | None, most_cells: int) -> Prompt:
    """It stops reading images once there are more than `most_cells`."""
    if not request.images:
        return Prompt(request.prompt, request.boundaries, request.last_user_end)
    if encoder is None:
        raise InvalidRequestError(
            "This model cannot read images. Its recipe names no checkpoints.mmproj.",
            request.images[0].param,
        )
    tokens: list[int] = []
    chunks: dict[int, ImageChunk] = {}
    # Each image's position in the request, and the tokens that it adds.
    growth: list[tuple[int, int]] = []
    taken = 0
    for image in request.images:
        if not taken <= image.position < len(request.prompt):
            raise InvalidRequestError("Text must follow a prompt's last image.", image.param)
        if len(tokens) > most_cells:
            break
        tokens += request.prompt[taken : image.position]
        taken, before = image.position, len(tokens)
        for part in encoder.split(image, request.cache_salt):
            if isinstance(part, ImageChunk):
                chunks[len(tokens)] = part
                tokens += [_FILLER] * part.cells
            else:
                tokens += part
        growth.append((image.position, len(tokens) - before))

    def moved(end: int) -> int:
        return end + sum(added for position, added in growth if position < end)

    return Prompt(
        (*tokens, *request.prompt[taken:]),
        tuple(map(moved, request.boundaries)),
        request.last_user_end and moved(request.last_user_end),
        chunks,
    )
