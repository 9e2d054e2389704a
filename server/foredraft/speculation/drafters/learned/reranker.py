"""Weighs what is known of each candidate.

It is a softmax over the candidates and "none of them", with one hidden layer. The weights come from
`benchmarks/fit_reranker.py`. It sees no token's identity, so they serve every model.
"""

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from foredraft.speculation.drafters.learned.optimizer import Floats

WEIGHTS_FILE = "reranker.json"


@dataclass(frozen=True)
class Reranker:
    features: tuple[str, ...]
    # The features' own weights, and then a row for each hidden unit.
    first: Floats
    output: Floats

    def probabilities(self, features: Floats) -> Floats:
        """`features` has a column for each candidate."""
        sums = self.first.dot(features)
        odds = np.exp(np.minimum(sums[0] + self.output.dot(np.maximum(sums[1:], 0)), 30))
        return np.asarray(odds / (1 + odds.sum()))


@cache
def fitted_reranker() -> Reranker:
    document = json.loads((files(__package__) / WEIGHTS_FILE).read_text("utf-8"))
    first = np.array(list(document["features"].values()), np.float32).T.copy()
    output = np.array(document["hidden units"], np.float32)
    return Reranker(tuple(document["features"]), first, output)
