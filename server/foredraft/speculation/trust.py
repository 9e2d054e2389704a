"""How far a sequence's drafts have lived up to their chances.

The chances come mostly from other requests, and the likeliest of them are the most overrated.
Where rows are dear, many drafts barely pay even at their word, so those have only a downside.
"""

# A sequence starts at this share, as if learned from this many expected tokens.
_FIRST_SHARE, _FIRST_TOKENS, _LEAST_SHARE = 0.7, 8.0, 0.5
# Each draft leaves this much of the evidence before it.
_KEPT = 0.9


class Trust:
    def __init__(self) -> None:
        self._share = _FIRST_SHARE
        self._accepted = self._expected = 0.0

    def discount(self, chance: float, worth: float) -> float:
        """A sure token loses little, so that a copy is drafted however dear its rows are. Beside
        other requests a token is `worth` less already, which counts towards the discount."""
        return chance * min(1.0, max(self._share, chance) / worth)

    def settle(self, accepted: int, expected: float) -> None:
        """After a draft was verified."""
        self._accepted = _KEPT * self._accepted + accepted
        self._expected = _KEPT * self._expected + expected
        share = (self._accepted + _FIRST_SHARE * _FIRST_TOKENS) / (self._expected + _FIRST_TOKENS)
        self._share = min(max(share, _LEAST_SHARE), 1.0)
