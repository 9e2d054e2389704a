"""Decides when a drafter whose own work takes time is worth running."""

from dataclasses import dataclass

from foredraft.contracts.runner import ROOT
from foredraft.speculation.session import Prices, Session

# A drafter that does not pay may still spend this share of decoding time to find out whether
# that has changed.
_EXPLORATION = 0.01
# An answer is expected to go on for as long again, and at least for this many tokens.
_LEAST_HORIZON = 128
_FIRST_ESTIMATE = 0.6


@dataclass
class _Account:
    # What the drafter would have gained in the steps that it sat out, and how many those were.
    missed_seconds: float = 0.0
    since: int = 0


class Payoff:
    """Only the `measured` schedule asks; under the others the answer is always yes."""

    def __init__(self, name: str) -> None:
        self._key = (name, "any")
        self._accounts: dict[Session, _Account] = {}
        self._credit = 0.0

    def forget(self, session: Session) -> None:
        self._accounts.pop(session, None)

    def track(self, session: Session, node: int) -> None:
        """Counts this guess towards the drafter's overall acceptance rate."""
        session.draft.keys[node] += (self._key,)

    def gain(self, session: Session, parent: int, prices: Prices, seconds: float) -> float:
        """The time that one more guess after `parent` should save, less the `seconds` it takes."""
        draft = session.draft
        reach = 1.0 if parent == ROOT else draft.reach[parent]
        rival = draft.likeliest_child(parent)
        unclaimed = reach - (0.0 if rival is None else draft.reach[rival])
        chance = session.rates.chance(self._key, _FIRST_ESTIMATE)
        # Where another drafter is right, this one mostly is too, and adds nothing.
        added = chance * unclaimed * (unclaimed / reach if reach else 0.0)
        return added * prices.token_seconds - seconds - prices.row_seconds * session.lanes

    def should_start(
        self, session: Session, prices: Prices, seconds: float, catch_up_seconds: float
    ) -> bool:
        """`seconds` is the cost of one guess; `catch_up_seconds` that of the tokens it missed."""
        if not session.measured:
            return True
        account = self._accounts.setdefault(session, _Account(since=session.generated))
        gain = self.gain(session, ROOT, prices, seconds)
        if gain > 0:
            account.missed_seconds += gain
            waited = session.generated - account.since
            horizon = min(session.remaining, max(session.generated, _LEAST_HORIZON))
            # Catching up is paid for once, and must pay back over the rest of the answer.
            expected = account.missed_seconds / (waited + 4) * horizon
            if gain < catch_up_seconds and expected < 1.5 * catch_up_seconds:
                return False
        else:
            self._credit = min(self._credit + _EXPLORATION * prices.token_seconds, 10.0)
            if self._credit < seconds + catch_up_seconds:
                return False
            self._credit -= seconds + catch_up_seconds
        account.missed_seconds, account.since = 0.0, session.generated
        return True

    def should_go_on(self, session: Session, parent: int, prices: Prices, seconds: float) -> bool:
        return not session.measured or self.gain(session, parent, prices, seconds) > 0
