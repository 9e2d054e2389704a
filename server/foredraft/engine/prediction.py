"""OpenAI's usage counts for a predicted output."""

from collections.abc import Sequence
from difflib import SequenceMatcher

# A run of common tokens shorter than this is a coincidence, unless it is the whole prediction.
_SHORTEST_RUN = 3


def predicted_tokens(prediction: Sequence[int], output: Sequence[int]) -> int:
    """How many of the prediction's tokens appear in the output, in order."""
    if not prediction:
        return 0
    shortest = min(_SHORTEST_RUN, len(prediction))
    blocks = SequenceMatcher(None, prediction, output).get_matching_blocks()
    return sum(block.size for block in blocks if block.size >= shortest)
