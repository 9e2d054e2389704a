"""Turns a model's own confidence into a calibrated chance of acceptance."""

from bisect import bisect_right

from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest

_BUCKET_EDGES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
_PRIORS = (0.15, 0.25, 0.38, 0.52, 0.64, 0.75, 0.84, 0.92, 0.97)


def add_by_confidence(
    request: DraftRequest, draft: Draft, parent: int, token: int, source: str, confidence: float
) -> int:
    """Adds the token, in a bucket by its confidence and by what other drafters have proposed."""
    level = bisect_right(_BUCKET_EDGES, confidence)
    standing, prior = standing_of(draft, parent, token, source, _PRIORS[level], 0.8)
    bucket = (source, level, standing, request.sequence.request.sampling.temperature == 0)
    return draft.add(parent, token, source, bucket, request.chance(bucket, prior))


def standing_of(
    draft: Draft, parent: int, token: int, source: str, prior: float, if_disputed: float
) -> tuple[str, float]:
    """Whether other drafters agree with the token, and its prior in the light of that."""
    rival = draft.likeliest_child(parent)
    if draft.child(parent, token) is not None:
        return "seconded", (1 + prior) / 2
    if rival is not None and draft.sources[rival] != source:
        return "disputed", prior * if_disputed
    return "alone", prior
