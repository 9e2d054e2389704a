"""A head costs nothing but copies while it is not wanted, and keeps within its memory."""

from dataclasses import replace

import numpy as np
import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.llama.kernels import PANEL
from foredraft.loading.drafters import heads
from foredraft.speculation.drafters.models import feature_feed
from foredraft.speculation.drafters.models.chain import Chain
from foredraft.speculation.drafters.models.shortlist import _Shortlist
from tests.heads.pairs import PAIRS
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    OFF,
    exact,
    fixed,
    load_tiny,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt
from tests.support.tiny_vocabulary import WORD_IDS

# A pass of a microsecond a row: no head is quick enough for this target.
INSTANT_TARGET = ((1, 1e-6), (64, 65e-6))


@pytest.fixture(params=["mtp-beside-qwen3next", "eagle3-llama", "dflash-llama", "dspark-qwen35"])
def pair(request):
    return PAIRS[request.param]


@pytest.fixture
def files(pair, tmp_path):
    return pair.write(tmp_path)


@pytest.mark.parametrize("speculation", [OFF, fixed("suffix")], ids=["none", "suffix"])
def test_a_request_without_the_head_neither_feeds_nor_runs_it(
    files, speculation, head_passes, monkeypatch
):
    engine, reads = load_tiny(*files), []
    monkeypatch.setattr(AuxHiddenStates, "read", lambda *arguments: reads.append(arguments))
    head_passes.clear()
    assert len(generate(engine, tiny_request(tiny_prompt(100), speculation)).ids) == 48
    assert head_passes == reads == []


def test_a_head_that_does_not_pay_is_not_fed_and_can_come_back(
    files, pair, head_passes, monkeypatch
):
    monkeypatch.setattr(feature_feed, "_BACKLOG_ROWS", 128)
    engine = load_tiny(*files, curve=INSTANT_TARGET)
    measured = SpeculativeConfig(spec_type=pair.kind)
    head_passes.clear()
    generate(engine, tiny_request(tiny_prompt(40), measured))
    long = tiny_request(tiny_prompt(600), measured, cache_prompt=True)
    answer = generate(engine, long).ids
    assert head_passes == []

    again = tiny_request((*long.prompt, *answer), fixed(pair.kind), cache_prompt=True)
    outcome = generate(engine, again)
    assert outcome.finished.cached_tokens >= 600
    assert outcome.drafted.accepted_tokens >= 8
    assert head_passes[0] <= 128


def test_a_prompt_longer_than_the_backlog_reaches_a_head_in_use_whole(
    files, pair, head_passes, monkeypatch
):
    monkeypatch.setattr(feature_feed, "_BACKLOG_ROWS", 64)
    engine = load_tiny(*files, batch_size=100)
    head_passes.clear()
    generate(engine, tiny_request(tiny_prompt(400), fixed(pair.kind), max_tokens=1))
    assert 400 - 64 <= sum(head_passes) <= 400


def test_a_head_with_too_few_cells_drafts_from_the_latest_tokens(
    files, pair, failures, monkeypatch
):
    def small(model, settings, *arguments, **keywords):
        return HeadRunner(model, replace(settings, cells=256), *arguments, **keywords)

    monkeypatch.setattr(heads, "HeadRunner", small)
    engine = load_tiny(*files)
    request = tiny_request(tiny_prompt(720), fixed(pair.kind), max_tokens=100)
    outcome = generate(engine, request)
    assert "goes on without its context" in failures.text
    failures.clear()
    assert sum(token.source == pair.kind for token in outcome.tokens[60:]) >= 5
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))


@pytest.mark.parametrize("schedule", ["fixed", "heuristic", "measured"])
def test_a_head_scores_only_its_shortlist(files, pair, schedule, monkeypatch):
    rows, extend = [], Chain.extend

    def recorded(chain, row, *arguments):
        rows.append(np.isfinite(row))
        return extend(chain, row, *arguments)

    def start_and_words(shortlist, tokens):
        shortlist.seen[:] = False
        shortlist.seen[WORD_IDS[0] // PANEL] = True
        return 1

    monkeypatch.setattr(Chain, "extend", recorded)
    monkeypatch.setattr(_Shortlist, "follow", start_and_words)
    speculation = SpeculativeConfig(spec_type=pair.kind, schedule=schedule, draft_max=3)
    assert generate(load_tiny(*files), tiny_request(tiny_prompt(300), speculation)).drafted.drafts
    scored = np.flatnonzero(np.any(rows, axis=0))
    assert WORD_IDS[0] in scored
    assert set(scored // PANEL) <= {0, WORD_IDS[0] // PANEL}


def test_a_step_takes_no_pass_that_the_heads_graph_does_not_need(files, pair, head_passes):
    engine = load_tiny(*files)
    head_passes.clear()
    drafted = generate(engine, tiny_request(tiny_prompt(10), fixed(pair.kind, 3))).drafted
    is_chained = pair.kind in ("draft-mtp", "draft-eagle3")
    assert len(head_passes) == (drafted.draft_tokens if is_chained else 2 * drafted.drafts)
