from hypothesis import given
from hypothesis import strategies as st

from foredraft.kv_cache.checkpoints import plan_checkpoints, surplus
from foredraft.kv_cache.prefix_index import BLOCK, BlockHashes, BlockKind, KvBlock, PrefixIndex
from foredraft.kv_cache.tokens import common_prefix

runs = st.tuples(st.sampled_from([1, 2, 257, -(2**61)]), st.integers(1, 200))
texts = st.lists(runs, min_size=1, max_size=4).map(lambda r: [t for t, n in r for _ in range(n)])


@given(st.lists(texts, max_size=8), texts)
def test_the_index_finds_the_longest_common_prefix_under_its_own_root(stored, prompt):
    index = PrefixIndex()
    for tokens in stored:
        path = BlockHashes(b"root", tokens)
        for end in (*range(BLOCK, len(tokens), BLOCK), len(tokens)):
            if not index.get(BlockKind.CELLS, *path.place(end)):
                index.add(KvBlock(BlockKind.CELLS, *path.place(end), end, 0))
    longest = max((common_prefix(tokens, prompt) for tokens in stored), default=0)
    blocks, common = index.chain(BlockHashes(b"root", prompt))
    assert (common, len(blocks)) == (longest, -(-longest // BLOCK))
    assert index.chain(BlockHashes(b"other", prompt)) == ([], 0)


def checkpoints(plan):
    return [KvBlock(BlockKind.CHECKPOINT, b"", b"", at, 10, marked=plan[at]) for at in sorted(plan)]


def worst_share_lost(positions, length):
    ends = [*positions[1:], length]
    return max(
        (end - 1 - at) / (end - 1) for at, end in zip(positions, ends, strict=True) if end > 257
    )


@given(st.integers(300, 200_000), st.lists(st.integers(1, 200_000), max_size=6))
def test_no_edit_of_a_prompt_is_more_than_a_quarter_beyond_a_checkpoint(length, boundaries):
    plan = plan_checkpoints(0, length, sorted(boundaries), None, 0)
    assert worst_share_lost([0, *sorted(plan)], length) <= 0.25
    assert len(plan) < 36


def test_a_long_conversation_keeps_few_checkpoints_and_that_bound():
    kept = []
    for length in range(300, 100_000, 50):
        kept += checkpoints({length: False})
        kept = [block for block in kept if block not in surplus(kept, 1 << 30, None)]
    assert worst_share_lost([block.length for block in kept], 100_000) <= 0.25
    assert len(kept) < 50


def test_a_tight_budget_keeps_the_last_user_message_and_the_end():
    blocks = checkpoints({1000: True, 30_000: False, 60_000: False, 60_100: True, 60_200: False})
    assert [block.length for block in surplus(blocks, 20, 60_100)] == [1000, 30_000, 60_000]
