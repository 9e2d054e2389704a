"""Orders a pass so that a recurrent model's snapshots survive it.

llama.cpp runs entries of unequal length as several micro-batches, and moves the states of each
one's sequences next to one another. A sequence that is pushed aside keeps its state but not its
snapshots, and a rollback may then succeed with another sequence's. A micro-batch of one sequence
moves nothing.
"""

from collections import defaultdict
from collections.abc import Sequence

from foredraft.contracts.runner import BatchEntry


def order_for_snapshots(
    entries: Sequence[BatchEntry], snapshot_rows: int, ubatch_rows: int
) -> tuple[list[list[int]], set[int]]:
    """The indices of the entries for each call in turn, and the slots whose snapshots will hold."""
    everything = list(range(len(entries)))
    rows = entries[0].rows
    if len(entries) == 1 or (
        all(entry.rows == rows for entry in entries) and rows * len(entries) <= ubatch_rows
    ):
        return [everything], {entry.slot for entry in entries}
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        if len(entry.tokens) < entry.rows <= snapshot_rows:
            by_length[entry.rows].append(index)
    if not by_length:
        return [everything], set()
    # Those that need no snapshots go first, then one micro-batch of several, then single ones.
    rows = max(by_length, key=lambda length: len(by_length[length]))
    together = by_length[rows][: ubatch_rows // rows]
    drafting = [index for group in by_length.values() for index in group]
    others = [index for index in everything if index not in drafting]
    calls = [others, together, *([index] for index in drafting if index not in together)]
    return [call for call in calls if call], {entries[index].slot for index in drafting}
