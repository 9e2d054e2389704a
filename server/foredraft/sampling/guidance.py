"""Classifier-free guidance."""

import numpy as np

from foredraft.sampling.rows import Row

# Past this the ranking is that of the difference alone, and float32 would only overflow.
_LARGEST_SCALE = 1e9


def guide(logits: Row, negative_logits: Row, scale: float) -> None:
    """`negative + scale * (logits - negative)`, in place.

    Taking log-softmaxes first, as the formula is often written, would only add a constant.
    """
    push = logits - negative_logits
    push *= np.float32(min(max(scale - 1, -_LARGEST_SCALE), _LARGEST_SCALE))
    finite = np.isfinite(push)
    if not finite.all():
        # A token that either sequence bans has no difference to scale. The model's NaN must show.
        push[~finite & ~np.isnan(negative_logits)] = 0
    logits += push
