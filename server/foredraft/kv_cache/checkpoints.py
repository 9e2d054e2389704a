"""Where a cache that cannot trim saves its state, and which of those states are worth keeping."""

import itertools
from collections.abc import Iterator, Sequence

from foredraft.contracts.cost_model import CostModel
from foredraft.kv_cache.prefix_index import KvBlock

# Each checkpoint ends a pass early, so the spaced ones begin only here.
_FIRST_SPACED = 256
# Going back to a checkpoint should cost at most this share of what matches.
_LOST_SHARE = 0.25
# So few tokens are not worth a checkpoint of their own.
_NEAR = 32
# Two prompts often agree for a few tokens beyond the place where the next one will part from both.
_MARGIN = 8
# Agents end their long system prompts with what differs between runs, such as the folder.
_SYSTEM_TAIL = 512
# How much likelier a prompt is to part at a marked checkpoint than at another.
_MARKED_ODDS = 30


def plan_checkpoints(
    start: int, length: int, boundaries: Sequence[int], last_user_end: int | None, common: int
) -> dict[int, bool]:
    """The positions for a prompt that is computed from `start`, and whether each is marked.

    `common` is how far it agrees with an earlier prompt.
    """
    ends = [end for end in boundaries if 0 < end < length]
    last = last_checkpoint(length, boundaries)
    marks = [*ends[:1], *([last_user_end] if last_user_end else [])]
    if ends and _LOST_SHARE * ends[0] > _SYSTEM_TAIL:
        marks.append(ends[0] - _SYSTEM_TAIL)
    if start + _NEAR < common < last:
        marks.append(max([common - _MARGIN, *(end for end in ends if end <= common)]))
    plan = {last: False} | dict.fromkeys(marks, True)
    # Where no message ends, the last tokens may be a template's or may merge with what is added.
    if last not in ends and start + _NEAR < length - _NEAR:
        plan.setdefault(length - _NEAR, False)
    # The latest messages are the likeliest to be edited.
    for end in reversed(ends[-2:]):
        if all(abs(end - at) > _NEAR for at in (start, *plan)):
            plan[end] = False
    for at in _spaced(length):
        before = max(other for other in (0, start, *plan) if other <= at) if at > start else at
        after = min((other for other in plan if other > at), default=length)
        if before < min(at, (1 - _LOST_SHARE) * after):
            plan[at] = False
    return {at: marked for at, marked in plan.items() if start < at < length}


def worth_an_upload(
    plan: dict[int, bool], start: int, length: int, ubatch_rows: int, costs: CostModel
) -> dict[int, bool]:
    """Those of a plan that pay where a GPU uploads the experts once more for each pass.

    Each pass that uploads leaves a checkpoint at its end anyway. Another one must be likely to save
    a later prompt more time than it takes from this one.
    """
    kept = {at: marked for at, marked in plan.items() if at >= length - _NEAR}
    for at in sorted(plan.keys() - kept.keys(), key=lambda at: (not plan[at], -at)):
        before = max(other for other in (start, *kept) if other < at)
        after = min(other for other in (length, *kept) if other > at)
        before += (at - before) // ubatch_rows * ubatch_rows
        whole, first, second = (
            costs.prefill_seconds(end - begin, begin)
            for begin, end in ((before, after), (before, at), (at, after))
        )
        if (first + second - whole) * (1 if plan[at] else _MARKED_ODDS) < whole - second:
            kept[at] = plan[at]
    return kept


def last_checkpoint(length: int, boundaries: Sequence[int]) -> int:
    """For a retry. A template may open the answer in another way once it is history, so the end
    of the last message serves the next turn too."""
    near = [end for end in boundaries if length - _NEAR <= end < length]
    return max(near, default=length - 1)


def next_spaced(length: int) -> int:
    """Where an answer that goes on from a checkpoint at `length` should have its next."""
    return max(_FIRST_SPACED, int(length / (1 - _LOST_SHARE)))


def _spaced(length: int) -> Iterator[int]:
    """256, 320, 384, 512, 640 and so on: from 2,048 they fall on whole micro-batches."""
    base = _FIRST_SPACED
    while base < length:
        yield from (at for quarters in (4, 5, 6) if (at := base * quarters // 4) < length)
        base *= 2


def surplus(checkpoints: Sequence[KvBlock], budget: int, keep: int | None) -> list[KvBlock]:
    """Those of one conversation's checkpoints, ascending, that are not worth their bytes.

    The last stays, and so does the one at `keep` for as long as any other does.
    """
    kept: list[KvBlock] = []
    end = checkpoints[-1].length if checkpoints else 0
    for block, following in itertools.pairwise(checkpoints):
        gap = following.length - (kept[-1].length if kept else 0)
        # They lie closer together towards the end, where most edits are.
        if block.marked or gap > min(_LOST_SHARE * following.length, end - block.length):
            kept.append(block)
    kept += checkpoints[-1:]

    def worth(index: int) -> tuple[bool, int]:
        """The tokens that it saves, times the places where a prompt could part to gain them."""
        block, before = kept[index], kept[index - 1].length if index else 0
        places = (kept[index + 1].length - block.length) * (_MARKED_ODDS if block.marked else 1)
        return block.length == keep, (block.length - before) * places

    while len(kept) > 1 and sum(block.size for block in kept) > budget:
        del kept[min(range(len(kept) - 1), key=worth)]
    return [block for block in checkpoints if block not in kept]
