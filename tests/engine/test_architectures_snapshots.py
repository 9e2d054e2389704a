"""A recurrent model's snapshots stay its own, whatever shares its passes."""

import random

import numpy as np
import pytest

from foredraft.contracts.runner import BatchEntry
from tests.support.tiny_engines import load_tiny
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_vocabulary import WORD_IDS

SLOTS = 4


@pytest.fixture
def runners(tmp_path):
    model = write_tiny_model(tmp_path, "qwen35")
    return [load_tiny(model, speculation={"draft_max": 6}).kv_cache.runner for _ in range(2)]


@pytest.mark.parametrize("seed", range(3))
def test_drafts_of_unequal_length_beside_prompts_are_taken_back_exactly(runners, seed):
    (shared, alone), pick = runners, random.Random(seed)
    for _ in range(25):
        entries = []
        for slot in pick.sample(range(SLOTS), pick.randint(2, SLOTS)):
            certain, drafted = pick.choice(
                [(1, 0), (1, 1), (1, 1), (1, 5), (2, 2), (9, 0), (20, 0)]
            )
            tokens, draft = (pick.choices(WORD_IDS, k=count) for count in (certain, drafted))
            entries.append(BatchEntry(slot, shared.held(slot), tokens, True, draft))
        logits, first = shared.decode(entries), 0
        for entry in entries:
            kept = entry.draft[: pick.randint(0, len(entry.draft))]
            assert shared.truncate(entry.slot, entry.start + len(entry.tokens) + len(kept))
            expected = alone.decode([BatchEntry(entry.slot, entry.start, entry.tokens, True, kept)])
            assert np.array_equal(logits[first : first + len(expected)], expected)
            first += entry.output_rows


def test_a_slot_that_other_passes_pushed_aside_refuses_to_roll_back(runners):
    runner = runners[0]
    runner.decode([BatchEntry(slot, 0, WORD_IDS[:4]) for slot in range(3)])
    runner.decode([BatchEntry(slot, 4, WORD_IDS[:4]) for slot in (0, 2)])
    assert not runner.truncate(1, 2)
    assert runner.truncate(2, 6)
