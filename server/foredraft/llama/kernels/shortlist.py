"""Has an output layer on the CPU compute only some of its logits."""

import ctypes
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
    if kernels._installed is None:
        yield
        return
    set_shortlist, listed = kernels._installed.library._c.foredraft_shortlist, panels.astype("i4")
    set_shortlist(listed.ctypes, ctypes.c_int64(len(listed)), ctypes.c_int64(vocabulary_size))
    try:
        yield
    finally:
        set_shortlist(None, ctypes.c_int64(0), ctypes.c_int64(0))
