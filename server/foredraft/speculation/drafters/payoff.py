"""Decides when a drafter whose own work takes time is worth running."""

from dataclasses import dataclass

from foredraft.contracts.runner import ROOT
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest, Prices, SequenceView

# A drafter that does not pay may still spend this share of decoding time to find out whether
# that has changed.
_EXPLORATION = 0.01
# An answer is expected to go on for as long again, and at least for this many tokens.
_LEAST_HORIZON = 128
_FIRST_ESTIMATE = 0.6
# A drafter that sits out gathers no evidence, and after a long prompt no trial is within that
# share. So that bad luck does not end it for good, it gets the benefit of this many standard
# errors, and each step that it sits out fades this share of what is known of it.
_BENEFIT_OF_DOUBT, _FADING = 0.5, 0.001


@dataclass
class _Account:
    # What the drafter would have gained in the steps that it sat out, and how many those were.
    missed_seconds: float = 0.0
    since: int = 0


class Payoff:
    """Only the `measured` schedule asks; under the others the answer is always yes."""

    def __init__(self, name: str) -> None:
        self._bucket = (name, "any")
        self._accounts: dict[SequenceView, _Account] = {}
        self._credit = 0.0

    def forget(self, sequence: SequenceView) -> None:
        self._accounts.pop(sequence, None)

    def track(self, draft: Draft, node: int) -> None:
        """Counts this draft token towards the drafter's overall acceptance rate."""
        draft.buckets[node] += (self._bucket,)

    def gain(
        self, request: DraftRequest, draft: Draft, parent: int, prices: Prices, seconds: float
    ) -> float:
        """The time that one more token after `parent` should save, less the `seconds` it takes."""
        reached = draft.reached(parent)
        worth = reached * prices.token_seconds
        verifying = prices.row_seconds * request.sequence.rows_per_token
        if worth <= verifying:
            return -seconds
        rival = draft.likeliest_child(parent)
        claimed = 0.0 if rival is None else draft.acceptance[rival] / reached
        covered = claimed
        if request.branching:
            rivals = (draft.acceptance[node] for node in draft.children.get(parent, {}).values())
            sent = sum(own for own in rivals if own * prices.token_seconds > verifying)
            covered = min(1.0, max(claimed, sent / reached))
        doubt = request.sequence.draft_state.rates.doubt(self._bucket)
        chance = min(1.0, request.chance(self._bucket, _FIRST_ESTIMATE) + _BENEFIT_OF_DOUBT * doubt)
        # Where another drafter is right, this one mostly is too, and adds nothing.
        mean = claimed + chance * (1 - covered) ** 2
        return _saving(mean, worth, verifying) - max(0.0, claimed * worth - verifying) - seconds

    def should_start(
        self, request: DraftRequest, prices: Prices, seconds: float, catch_up_seconds: float
    ) -> bool:
        """`seconds` is the cost of one draft token; `catch_up_seconds` that of those it missed."""
        if not request.measured:
            return True
        sequence = request.sequence
        account = self._accounts.setdefault(sequence, _Account(since=sequence.generated))
        gain = self.gain(request, request.draft, ROOT, prices, seconds)
        if gain > 0:
            account.missed_seconds += gain
            waited = sequence.generated - account.since
            horizon = min(sequence.remaining, max(sequence.generated, _LEAST_HORIZON))
            # Catching up is paid for once, and must pay back over the rest of the answer.
            expected = account.missed_seconds / (waited + 4) * horizon
            if gain < catch_up_seconds and expected < 1.5 * catch_up_seconds:
                return False
        else:
            sequence.draft_state.rates.fade(self._bucket, _FADING)
            self._credit = min(self._credit + _EXPLORATION * prices.token_seconds, 10.0)
            if self._credit < seconds + catch_up_seconds:
                return False
            self._credit -= seconds + catch_up_seconds
        account.missed_seconds, account.since = 0.0, sequence.generated
        return True

    def should_go_on(
        self, request: DraftRequest, draft: Draft, parent: int, prices: Prices, seconds: float
    ) -> bool:
        return not request.measured or self.gain(request, draft, parent, prices, seconds) > 0


def _saving(mean: float, worth: float, verifying: float) -> float:
    """What a token saves, if its chance will be known before the planner pays for its row.

    Chances are taken to spread from 0 to 1 around the mean, and the low ones cost nothing.
    """
    return float(mean * worth * (1 - verifying / worth) ** (1 / mean))
