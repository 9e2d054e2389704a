"""How far a sequence's forecasts have come true.

The mixer is fitted to real text and corrects itself slowly. On text that only looks repetitive,
such as a table of random numbers, it is far too sure.
"""

from dataclasses import replace

from foredraft.speculation.learning.mixer import Forecast

# Each forecast leaves this much of the evidence before it, which starts as this many right ones.
_KEPT, _FIRST_TOKENS = 0.98, 2.0
# A shortfall of up to this factor is put down to luck.
_LUCK = 1.2


class Calibration:
    def __init__(self) -> None:
        self._right = self._expected = 0.0

    def settle(self, forecast: Forecast, token: int) -> None:
        best = int(forecast.chances.argmax())
        self._right = _KEPT * self._right + (forecast.tokens[best] == token)
        self._expected = _KEPT * self._expected + float(forecast.chances[best])

    def tempered(self, forecast: Forecast) -> Forecast:
        share = _LUCK * (self._right + _FIRST_TOKENS) / (self._expected + _FIRST_TOKENS)
        return forecast if share >= 1 else replace(forecast, chances=share * forecast.chances)
