"""Orders a pass so that a recurrent model's snapshots survive it.

llama.cpp runs spans of unequal length as several micro-batches, and moves the states of each one's
sequences next to one another. A sequence that is pushed aside keeps its state but not its
snapshots, and a rollback may then succeed with another sequence's. A micro-batch of one sequence
moves nothing.
"""

from collections import defaultdict
from collections.abc import Sequence

from foredraft.contracts.runner import Span


def order_for_snapshots(
    spans: Sequence[Span], snapshot_rows: int, ubatch_rows: int
) -> tuple[list[list[int]], set[int]]:
    """The indices of the spans for each call in turn, and the slots whose snapshots will hold."""
    everything = list(range(len(spans)))
    rows = spans[0].rows
    if len(spans) == 1 or (
        all(span.rows == rows for span in spans) and rows * len(spans) <= ubatch_rows
    ):
        return [everything], {span.slot for span in spans}
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, span in enumerate(spans):
        if len(span.tokens) < span.rows <= snapshot_rows:
            by_length[span.rows].append(index)
    if not by_length:
        return [everything], set()
    # Those that need no snapshots go first, then one micro-batch of several, then single ones.
    rows = max(by_length, key=lambda length: len(by_length[length]))
    together = by_length[rows][: ubatch_rows // rows]
    guessing = [index for group in by_length.values() for index in group]
    others = [index for index in everything if index not in guessing]
    calls = [others, together, *([index] for index in guessing if index not in together)]
    return [call for call in calls if call], {spans[index].slot for index in guessing}
