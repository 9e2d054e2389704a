"""The conversations that were computed lately, whether or not they are still cached.

They say why a prompt's tokens are computed again. A prompt is compared only with conversations of
its own cache salt, and runs of its tokens are recognised wherever an edit has moved them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from foredraft.contracts.events import CacheMiss, MissReason
from foredraft.kv_cache.prefix_index import BLOCK, BlockKind, KvBlock, root_key

Tokens = NDArray[np.int64]

# Fewer tokens than this, computed again, are no miss.
_LEAST_MISS = 64
# Where a prompt parts this near the end of an earlier one, only the old answer differs.
SAME_CONVERSATION = 8
_MOST_TOKENS, _MOST_CONVERSATIONS = 2 << 20, 1024
# So many tokens in a row do not agree by chance.
_RUN = 32
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=_RUN) * 2 + 1
# Many conversations may tie, by a system prompt alone.
_MOST_TIES = 8


@dataclass(eq=False)
class PastSequence:
    # The key of the empty prefix, which stands for the cache salt and the model's identity.
    root: bytes
    tokens: Tokens
    prompt_length: int
    hashes: Tokens = field(init=False)

    def __post_init__(self) -> None:
        self.hashes = np.unique(_hashes(self.tokens, _RUN))

    def common_prefix(self, tokens: Tokens) -> int:
        length = min(len(tokens), len(self.tokens))
        differs = tokens[:length] != self.tokens[:length]
        return int(differs.argmax()) if differs.any() else length

    def moved(self, tokens: Tokens, start: int) -> int:
        """How many of the tokens from `start` on it has too, anywhere from there on."""
        found = np.flatnonzero(np.isin(_hashes(tokens[start:]), _hashes(self.tokens[start:])))
        return int(np.minimum(np.diff(found), _RUN).sum()) + _RUN if len(found) else 0


class History:
    def __init__(self, identity: bytes, files: Mapping[bytes, Sequence[KvBlock]]) -> None:
        """`files` has the blocks on the disk by their identity, of which this load has one."""
        self._identity, self._identities = identity, {identity, *files}
        # The oldest first.
        self._conversations: list[PastSequence] = []
        self._recall(block for blocks in files.values() for block in blocks)

    def __contains__(self, conversation: PastSequence) -> bool:
        return conversation in self._conversations

    def add(self, salt: str, tokens: Sequence[int], prompt_length: int) -> None:
        """It takes the place of the turn that it continues."""
        if len(tokens) < _LEAST_MISS:
            return
        new = PastSequence(
            root_key(self._identity, salt), np.array(tokens, np.int64), prompt_length
        )
        old = self._closest(salt, new.tokens, len(tokens))
        if old and old.common_prefix(new.tokens) >= old.prompt_length - SAME_CONVERSATION:
            self._conversations.remove(old)
        self._conversations.append(new)
        size = sum(len(each.tokens) for each in self._conversations)
        while size > _MOST_TOKENS or len(self._conversations) > _MOST_CONVERSATIONS:
            size -= len(self._conversations.pop(0).tokens)

    def closest(self, salt: str, prompt: Sequence[int]) -> PastSequence | None:
        """The one that has the most of the prompt."""
        return self._closest(salt, np.array(prompt, np.int64), 0)

    def miss(
        self, salt: str, prompt: Sequence[int], *, cached: int, stored: int, usable: int
    ) -> CacheMiss | None:
        """The cache had `stored` of the prompt's tokens, the request could take `usable`, and it
        got `cached`. Of several reasons, the one that cost the most tokens is given."""
        if len(prompt) - cached < _LEAST_MISS:
            return None
        tokens = np.array(prompt, np.int64)
        if not (earlier := self._closest(salt, tokens, cached)):
            return None
        differs = max(earlier.common_prefix(tokens), cached)
        # The last token is always computed.
        same = min(differs, len(prompt) - 1)
        usable = min(same, usable if earlier.root == root_key(self._identity, salt) else cached)
        stored = min(usable, stored)
        lost: dict[MissReason, int] = {
            "changed": earlier.moved(tokens, differs),
            "settings": same - usable,
            "evicted": usable - stored,
            "no_checkpoint": stored - cached,
        }
        total = sum(lost.values())
        return (
            CacheMiss(max(lost, key=lost.__getitem__), total, differs)
            if total >= _LEAST_MISS
            else None
        )

    def _recall(self, blocks: Iterable[KvBlock]) -> None:
        """Starts from the latest of the conversations that these files' blocks spell."""
        by_key = {block.key: block for block in blocks if block.kind is BlockKind.CELLS}
        ends = by_key.keys() - {block.parent for block in by_key.values()}
        room = _MOST_TOKENS
        for key in sorted(ends, key=lambda key: -by_key[key].used_ns)[:_MOST_CONVERSATIONS]:
            chain = [by_key[key]]
            while chain[-1].parent in by_key:
                chain.append(by_key[chain[-1].parent])
            if (room := room - chain[0].length) < 0:
                return
            if chain[-1].length <= BLOCK:
                tokens = np.frombuffer(b"".join(block.tokens for block in chain[::-1]), np.int64)
                self._conversations.insert(0, PastSequence(chain[-1].parent, tokens, len(tokens)))

    def _closest(self, salt: str, tokens: Tokens, cached: int) -> PastSequence | None:
        """The `cached` tokens cannot have moved, so fewer of their runs are looked for."""
        roots = {root_key(identity, salt) for identity in self._identities}
        own = [each for each in self._conversations if each.root in roots]
        cut = cached - cached % _RUN
        hashes = np.sort(np.concatenate([_hashes(tokens[:cut], _RUN), _hashes(tokens[cut:])]))
        if not own or not len(hashes):
            return None
        known = np.concatenate([each.hashes for each in own])
        is_found = hashes[np.searchsorted(hashes, known) % len(hashes)] == known
        holders = np.repeat(np.arange(len(own)), [len(each.hashes) for each in own])
        scores = np.bincount(holders[is_found], minlength=1)
        ties = [own[n] for n in np.flatnonzero(scores == max(scores.max(), 1))[::-1][:_MOST_TIES]]
        return max(ties, key=lambda each: each.common_prefix(tokens), default=None)


def _hashes(tokens: Tokens, step: int = 1) -> Tokens:
    """Of the run that starts at every `step`th token."""
    if len(tokens) < _RUN:
        return tokens[:0]
    return sliding_window_view(tokens, _RUN)[::step] @ _WEIGHTS
