"""Turns a draft token's features into its acceptance probability.

It is a logistic regression for each drafter, with a bias for each request. Every weight has a
variance, as in a Kalman filter, so that a surprise moves the weights that are least certain.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from foredraft.speculation.parameters import POLICY


class TokenFeatures(NamedTuple):
    """What a drafter knows of a token that it proposes."""

    drafter: str
    # How many tokens before it match an earlier text, and the share of such matches that have it.
    match_length: int | None = None
    agreement: float = 1.0
    # The probability that the drafter's own model gives it.
    confidence: float | None = None
    # Whatever else sets it apart, such as its depth or where its match lies.
    flags: tuple[Hashable, ...] = ()
    # Whether the confidence already takes the other drafters' tokens into account.
    revises: bool = False


@dataclass(slots=True)
class _Weight:
    mean: float
    variance: float
    drift: float


@dataclass(slots=True, eq=False)
class Estimate:
    """The probability that a token is accepted once its parent is, and what that rests on."""

    probability: float
    terms: list[tuple[_Weight, float]]

    def learn(self, hits: int, trials: int) -> None:
        information = trials * self.probability * (1 - self.probability)
        damping = 1 + information * sum([w.variance * value * value for w, value in self.terms])
        error = (hits - trials * self.probability) / damping
        for weight, value in self.terms:
            spread = weight.variance * value
            weight.mean += spread * error
            weight.variance += trials * weight.drift - spread * spread * information / damping


class _Weights(dict[Hashable, _Weight]):
    def __missing__(self, feature: Hashable) -> _Weight:
        mean, std = POLICY.feature_priors.get(str(feature), POLICY.other_prior)
        weight = self[feature] = _Weight(mean, std**2, POLICY.weight_drift)
        return weight


class AcceptanceModel:
    def __init__(self, shared: "AcceptanceModel | None" = None) -> None:
        """A request's model has biases of its own, and the `shared` one's weights."""
        self._weights: dict[str, _Weights] = shared._weights if shared else {}
        self._biases: dict[str, _Weight] = {}

    def estimate(
        self, features: TokenFeatures, earlier: float | None = None, rival: float = 0.0
    ) -> Estimate:
        """Other drafters have given the same token the probability `earlier`, and the likeliest of
        their other tokens `rival`."""
        name, length, agreement, confidence, flags, revises = features
        if name not in self._biases:
            self._biases[name] = _Weight(0.0, POLICY.request_std**2, POLICY.request_drift)
            self._weights.setdefault(name, _Weights())
        weights = self._weights[name]
        terms = [(self._biases[name], 1.0), (weights["constant"], 1.0)]
        terms += [(weights[flag], 1.0) for flag in flags]
        if length is not None:
            # Centred, since the filter takes the weights to be independent.
            size = math.log((length + 4) / 7)
            terms += (weights["match"], 1.0), (weights["match length"], size)
            if agreement < 1:
                # Long matches that part ways cannot both be as sure as either would be alone.
                terms.append((weights["agreement"], math.log(agreement) * max(1, 1 + 0.65 * size)))
        if confidence is not None:
            terms.append((weights["confidence"], _log_odds(confidence)))
        if revises:
            if earlier is not None:
                terms.append((weights["revised"], _log_odds(earlier) - _log_odds(confidence or 0)))
        elif earlier is not None:
            terms += (weights["seconded"], 1.0), (weights["seconded odds"], _surprisal(earlier))
        elif rival:
            terms.append((weights["disputed odds"], _surprisal(rival)))
        log_odds = sum([weight.mean * value for weight, value in terms])
        return Estimate(0.5 + 0.5 * math.tanh(log_odds / 2), terms)


def _log_odds(probability: float) -> float:
    """Within about 5 either way, so that no single feature can make a token certain."""
    return math.log((probability + 0.01) / (1.01 - probability))


def _surprisal(probability: float) -> float:
    """Of a miss."""
    return -math.log(1.01 - probability)
