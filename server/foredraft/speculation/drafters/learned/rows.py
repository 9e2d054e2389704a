"""The little that is kept of a row of logits."""

import math

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import Logits
from foredraft.speculation.drafters.learned.examples import LABELS

# The likeliest places in a row, and their shares.
Labels = tuple[NDArray[np.intp], NDArray[np.float32]]

_LABEL_GAP, _LABEL_TEMPERATURE = 5.0, 0.7


def labels_of(row: Logits) -> Labels | None:
    """The best place is repeated, with no share, to fill them up. None if the row is not finite."""
    peak = float(row.max())
    if not math.isfinite(peak):
        return None
    (near,) = (row >= peak - _LABEL_GAP).nonzero()
    if len(near) > 64 * LABELS:
        near = near[row[near].argpartition(-LABELS)[-LABELS:]]
    gaps = row[near] - peak
    order = (-gaps).argsort()[:LABELS]
    places, shares = np.full(LABELS, near[order[0]]), np.zeros(LABELS, np.float32)
    places[: len(order)], shares[: len(order)] = (
        near[order],
        np.exp(gaps[order] / _LABEL_TEMPERATURE),
    )
    return places, shares / shares.sum()
