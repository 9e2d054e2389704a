"""Backs off from drafting for a sequence while that costs more than it saves.

Even a lookup takes a few tenths of a millisecond, which matters where a step takes five.
"""

# It skips up to this many steps in a row, and more where drafting takes over this share of a
# token's time, as it does when several requests share a short step.
_MOST_SKIPPED, _MOST_SKIPPED_IF_DEAR, _DEAR = 7, 15, 0.03
# The balance is a mean over about this many steps, and starts this many tokens in credit.
_MEMORY, _FIRST_CREDIT = 32, 0.03
# Drafting that takes less than this share of a token's time is never worth a missed draft.
_NEGLIGIBLE = 0.01
# A sequence gives way for this many steps, unless its balance is this high, as in a copy.
_GIVEN_WAY, _COPYING = 7, 0.4


class Backoff:
    def __init__(self) -> None:
        # Tokens gained in a step that drafts, less its costs in tokens' time.
        self.balance = _FIRST_CREDIT
        self._length = 0
        self._left = 0

    @property
    def pays(self) -> bool:
        """Whether it has lately gained more than it was lent."""
        return self.balance > _FIRST_CREDIT

    @property
    def will_skip(self) -> bool:
        return self._left > 0

    def skips_step(self) -> bool:
        """Whether this step passes without drafting."""
        if not self._left:
            return False
        self._left -= 1
        return True

    def give_way(self) -> None:
        """Leaves the next steps' time and cheap rows to other sequences."""
        if self.balance < _COPYING:
            self._left = max(self._left, _GIVEN_WAY)

    def settle(self, accepted: int, drafting: float, verifying: float) -> None:
        """After a step that drafted. Both costs are in units of a plain token's time."""
        self.balance += (accepted - drafting - verifying - self.balance) / _MEMORY
        if accepted or self.balance >= 0 or drafting < _NEGLIGIBLE:
            self._length = 0
        else:
            most = _MOST_SKIPPED_IF_DEAR if drafting > _DEAR else _MOST_SKIPPED
            self._length = self._left = min(2 * self._length + 1, most)
