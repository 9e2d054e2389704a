"""`draft_max` counts the tokens verified for a sequence in a step."""

from typing import get_args

from foredraft.contracts.recipe import SpecType, SpeculativeConfig
from foredraft.speculation.drafters.registry import DRAFTERS
from tests.support.reciter import Reciter

FILE = list(range(257, 557))


def drafts(server):
    return [len(entries[0].draft) for entries in server.runner.passes if entries[0].draft]


def test_every_spec_type_is_in_the_registry():
    named = {name for name, spec in DRAFTERS.items() if not spec.follows_grammar}
    assert named == set(get_args(SpecType)) - {"auto", "none"}


def test_a_tree_has_no_more_nodes_than_draft_max():
    server, text = Reciter(), [257 + n * n % 7 + n // 3 % 5 for n in range(400)]
    server.answer(text[:250], text[250:][::-1], speculation=SpeculativeConfig(draft_max=3))
    assert any(entries[0].parents for entries in server.runner.passes)
    assert max(drafts(server)) == 3


def test_a_request_may_raise_draft_max_and_is_told_when_a_pass_cannot_hold_it(caplog):
    for asked, verified, cap in [(40, 40, None), (200, 47, 47)]:
        server, config = Reciter(), SpeculativeConfig(schedule="fixed", draft_max=asked)
        stats = server.answer([*FILE, 10], FILE, speculation=config).finished.speculation
        assert (max(drafts(server)), stats.draft_max_capped_at) == (verified, cap)
    assert [record.message.split(",")[0] for record in caplog.records] == [
        "draft_max 200 is capped at 47"
    ]


def test_one_drafters_bounds_do_not_bind_another():
    config = SpeculativeConfig(
        spec_type=("suffix", "ngram-simple"),
        schedule="fixed",
        draft_max=3,
        drafters={"ngram-simple": {"draft_min": 20, "draft_max": 30}},
    )
    server = Reciter()
    outcome = server.answer([*FILE[:60], 10], FILE[:60], speculation=config)
    # Until twelve tokens match, suffix drafts alone.
    assert drafts(server)[:4] == [3, 3, 3, 30]
    assert {token.source for token in outcome.tokens} == {"model", "suffix", "ngram-simple"}
