"""When a waiting sequence may start, and what it finds computed when it does."""

from dataclasses import replace

from foredraft.contracts.cost_model import CostModel
from foredraft.engine.sequence import Branch, Sequence, Status
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.checkpoints import (
    last_checkpoint,
    next_spaced,
    plan_checkpoints,
    worth_an_upload,
)
from foredraft.kv_cache.prefix_cache import PrefixCache
from foredraft.kv_cache.tokens import before_image, common_prefix

# Cells that each running sequence must have to grow into before another is let in.
_HEADROOM = 64
# A prompt waits for another's prefill if that will save it this many tokens.
_WORTH_WAITING_FOR = 32


class Admission:
    def __init__(
        self,
        kv_cache: KvCache,
        prefix_cache: PrefixCache,
        running: list[Sequence],
        cost_model: CostModel,
    ) -> None:
        self._kv_cache = kv_cache
        self._prefix_cache = prefix_cache
        self._running = running
        self._cost_model = cost_model

    def should_wait_for_prefix(self, sequence: Sequence) -> bool:
        """Whether a running prefill is about to compute much of this prompt. If that takes a
        checkpoint to be of use, the prefill is told to leave one."""
        for other in self._running:
            if other.generated or other.salt != sequence.salt:
                continue
            if other.request is sequence.request:
                return True
            tokens = sequence.cache_tokens
            common = min(common_prefix(other.cache_tokens, tokens), other.prompt_length - 1)
            common = before_image(tokens, min(common, _most_reused(sequence, sequence)))
            if common > other.num_computed_tokens and (
                common - self._prefix_cache.known(tokens, sequence.salt) > _WORTH_WAITING_FOR
            ):
                if not self._kv_cache.capabilities.can_trim:
                    other.checkpoint_positions[common] = True
                sequence.expected_cached = common
                return True
        return False

    def fits(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """Whether the KV pool has room for it beside these running sequences."""
        if not others:
            return True
        kv_cache = self._kv_cache
        branches = [branch for other in others for branch in other.branches]
        if len(branches) + len(sequence.branches) > kv_cache.limits.slots:
            return False
        needed = kv_cache.used_cells([branch.slot for branch in branches])
        needed += sum(branch.num_uncomputed_tokens for branch in (*branches, *sequence.branches))
        if kv_cache.capabilities.can_share:
            # Cells that it will share with a running sequence are already counted.
            tokens = sequence.cache_tokens
            same = [other for other in others if other.salt == sequence.salt]
            needed -= max((common_prefix(kv_cache.tokens[o.slot], tokens) for o in same), default=0)
        for other in (*others, sequence):
            needed += min(other.remaining, _HEADROOM) * other.rows_per_token
        return needed <= kv_cache.limits.cells

    def is_at_hand(self, sequence: Sequence) -> bool:
        """While others run, a prefix is read from the disk beside their steps."""
        return not self._running or self._prefix_cache.is_at_hand(
            sequence.cache_tokens, sequence.salt, _most_reused(sequence, sequence)
        )

    def start(self, sequence: Sequence) -> None:
        acquired = []
        for branch in sequence.branches:
            most, keep = _most_reused(sequence, branch), branch.prompt.last_user_end
            acquired.append(
                self._prefix_cache.acquire(branch.cache_tokens, sequence.salt, most, keep)
            )
            branch.slot = acquired[-1].slot
            branch.num_computed_tokens = len(self._kv_cache.tokens[branch.slot])
        sequence.status = Status.RUNNING
        self._running.append(sequence)
        sequence.prefill_tokens, sequence.forgone_rows = sequence.pending, 0
        if sequence.has_started:
            return
        sequence.has_started = True
        sequence.cached_tokens, sequence.cache_tier = sequence.num_computed_tokens, acquired[0].tier
        if sequence.choice == 0:
            self._explain_miss(sequence, acquired[0].common)
        if not self._kv_cache.capabilities.can_trim:
            ubatch_rows = self._kv_cache.limits.ubatch_rows or 0
            _plan_checkpoints(sequence, acquired[0].common, ubatch_rows, self._cost_model)
        sequence.draft_state.begin(sequence)

    def _explain_miss(self, sequence: Sequence, stored: int) -> None:
        request = sequence.request
        miss = self._prefix_cache.history.miss(
            request.cache_salt,
            sequence.cache_tokens,
            cached=sequence.cached_tokens,
            stored=stored,
            usable=_most_reused(sequence, sequence) if request.cache_prompt else 0,
        )
        sequence.cache_miss = miss and replace(miss, where=sequence.prompt.field_at(miss.token))


def _most_reused(sequence: Sequence, branch: Branch) -> int:
    """The last token is always computed, and so is each whose row must be scored."""
    if branch is sequence and sequence.scoring_prompt:
        return len(sequence.prompt_logprobs or ())
    return len(branch.tokens) - 1


def _plan_checkpoints(sequence: Sequence, common: int, ubatch_rows: int, costs: CostModel) -> None:
    prompt, length = sequence.prompt, sequence.prompt_length
    if not sequence.salt.private:
        start = sequence.num_computed_tokens
        plan = plan_checkpoints(start, length, prompt.boundaries, prompt.last_user_end, common)
        if costs.uploads(ubatch_rows):
            plan = worth_an_upload(plan, start, length, ubatch_rows, costs)
        sequence.next_checkpoint = next_spaced(length)
    elif sequence.request.choices > 1:
        plan = {last_checkpoint(length, prompt.boundaries): False}
    else:
        return
    tokens = sequence.cache_tokens
    sequence.checkpoint_positions = {before_image(tokens, at): mark for at, mark in plan.items()}
