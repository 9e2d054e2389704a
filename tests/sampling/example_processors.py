"""Logits processors as a user might write them."""

import numpy as np


class RotatingBan:
    """Bans the likeliest token at every `period`-th call. One call too many would shift it."""

    def __init__(self, context):
        self.period = context.options.pop("period")
        self.calls = 0

    def process(self, logits):
        self.calls += 1
        if self.calls % self.period:
            return None
        return np.where(logits == logits.max(), -np.inf, logits)

    def commit(self, token):
        pass


class Faulty:
    def __init__(self, context):
        self.fault = context.options["fault"]

    def process(self, logits):
        if self.fault == "exit":
            raise SystemExit("giving up")
        return {"shape": logits[:3], "nan": logits * np.nan, "commit": None}[self.fault]

    def commit(self, token):
        raise RuntimeError("cannot commit")
