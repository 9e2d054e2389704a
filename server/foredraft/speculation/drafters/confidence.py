"""Turns a model's own confidence into a calibrated guess."""

from bisect import bisect_right

from foredraft.speculation.session import Session

_CLASS_EDGES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
_PRIORS = (0.15, 0.25, 0.38, 0.52, 0.64, 0.75, 0.84, 0.92, 0.97)


def confident_guess(
    session: Session, parent: int, token: int, source: str, confidence: float
) -> int:
    """Adds the guess, in a class by its confidence and by what other drafters have guessed."""
    level = bisect_right(_CLASS_EDGES, confidence)
    draft, prior = session.draft, _PRIORS[level]
    rival = draft.likeliest_child(parent)
    if draft.child(parent, token) is not None:
        standing, prior = "seconded", (1 + prior) / 2
    elif rival is not None and draft.sources[rival] != source:
        standing, prior = "disputed", prior * 0.8
    else:
        standing = "alone"
    greedy = session.request.sampling.temperature == 0
    return session.guess(parent, token, source, (source, level, standing, greedy), prior)
