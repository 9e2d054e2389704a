"""Has an output layer on the CPU compute only some of its logits."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from foredraft.llama import kernels

# The kernels compute this many neighbouring tokens together.
PANEL = 32


@contextmanager
def scoring_only(panels: NDArray[np.intp], vocabulary_size: int) -> Iterator[None]:
    """Within this, tokens outside the ascending `panels` get a logit of minus infinity.

    Where the kernels do not run the output layer, as on a GPU, every token is scored.
    """
    library = kernels.active_library()
    if library is None:
        yield
        return
    listed = panels.astype(np.int32)
    library.set_shortlist(listed, vocabulary_size)
    try:
        yield
    finally:
        library.set_shortlist(listed[:0], vocabulary_size)
