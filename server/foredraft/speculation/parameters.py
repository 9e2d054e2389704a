"""The speculation policy's constants. `benchmarks/policy.py` shows what a change to one does."""

from collections.abc import Mapping
from dataclasses import dataclass, field


def _feature_priors() -> dict[str, tuple[float, float]]:
    return {
        "constant": (0.0, 0.2),
        # A match of two or three tokens is right about half the time, and one of 40 nearly always.
        "match": (0.3, 0.2),
        "match length": (1.4, 0.18),
        "agreement": (1.3, 0.1),
        # What is shared with an earlier answer is often a template with other values.
        "history": (-0.85, 0.4),
        "confidence": (1.0, 0.3),
        # A draft model or head starts as trusted, but its own confidence may be far off.
        "model": (0.4, 1.0),
        # A grammar forces bytes, and the model may still spell them with other tokens.
        "forced": (3.0, 1.0),
        # An earlier drafter has the same token, or another one.
        "seconded": (0.7, 0.3),
        "seconded odds": (0.7, 0.2),
        "disputed odds": (-0.7, 0.2),
        # How much of an earlier estimate is kept when a drafter that has seen it revises it.
        "revised": (0.25, 0.15),
    }


@dataclass(frozen=True)
class PolicyParameters:
    # The acceptance model, in log odds. First the mean and standard deviation of each weight.
    feature_priors: Mapping[str, tuple[float, float]] = field(default_factory=_feature_priors)
    other_prior: tuple[float, float] = (0.0, 0.4)
    # Requests differ more than anything else does: an edit copies, and an essay only quotes.
    request_std: float = 0.3
    # With each token, the variance of a weight and of a request's bias grows by this much.
    weight_drift: float = 2e-5
    request_drift: float = 5e-4

    # The planner picks the best of noisy estimates, so a plan must beat plain decoding by this.
    margin: float = 0.01
    # A drafter offers tokens down to this share of the probability that pays for a row, since a
    # later drafter may second them, and never below the second figure.
    offer_share: float = 0.75
    least_offered: float = 0.02

    # The share of the decoding time that a drafter may take while it gains nothing.
    exploration_share: float = 0.002
    # A draft model or head may lose this many tokens at first, so that bad luck does not end it.
    head_trust: float = 12.0
    # The draft gate forgets over this many steps.
    model_memory: float = 400.0
    # Asking the gate and planning take about this long, with the caches that a pass has emptied.
    # That is 2% of a quick step, so where no drafter pays it is done only once in so many steps.
    planning_seconds: float = 250e-6
    retry_steps: int = 8
    # A request's own record is this long, and starts with the model's, weighed as this many runs.
    request_memory: float = 64.0
    model_weight: float = 8.0
    # An answer is expected to go on for as many tokens as it has, or at least these.
    least_horizon: int = 100
    # Reading a prompt is judged by what the drafter would have gained so far, after this many
    # tokens of no gain.
    catch_up_delay: float = 16.0

    # The learned drafter may collect samples for this share of the passes' time while it pays,
    # and in spells of this many seconds.
    sample_share: float = 0.01
    sample_spell: float = 0.005


POLICY = PolicyParameters()
