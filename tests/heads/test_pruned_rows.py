"""Rows that only fill a head's cache get keys and values alone, and no draft or token changes."""

import numpy as np
import pytest

from foredraft.llama.heads.runner import HeadRunner
from foredraft.speculation.drafters.models.chain import Chain
from tests.heads.pairs import PAIRS
from tests.loading.conftest import runners  # noqa: F401
from tests.support.scripted_model import generate
from tests.support.simulated_gpu import simulated_gpu
from tests.support.tiny_engines import (
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt

CHAINED = [name for name in PAIRS if name.startswith(("mtp", "eagle3"))]


@pytest.fixture(scope="module", params=CHAINED)
def pair(request):
    return PAIRS[request.param]


@pytest.fixture(scope="module")
def files(pair, tmp_path_factory):
    return pair.write(tmp_path_factory.mktemp("heads"))


def drafted_with_and_without(monkeypatch, files, requests, **options):
    """For a head that prunes and one that does not: every row that it drafted from."""
    rows, extend = [], Chain.extend
    monkeypatch.setattr(
        Chain, "extend", lambda self, row: (rows.append(row.copy()), extend(self, row))[1]
    )
    for prune in (HeadRunner.prune_graphs, lambda _: None):
        monkeypatch.setattr(HeadRunner, "prune_graphs", prune)
        engine = load_tiny(*files, **options)
        rows.clear()
        outcomes = run_together(engine, requests)
        assert all(outcome.drafted.accepted_tokens for outcome in outcomes)
        yield engine, outcomes, np.array(rows)


def test_every_drafted_row_and_every_token_stays_the_same(files, pair, monkeypatch):
    requests = [tiny_request(tiny_prompt(n), fixed(pair.kind), max_tokens=24) for n in (300, 2, 50)]
    (engine, outcomes, pruned), (*_, whole) = drafted_with_and_without(monkeypatch, files, requests)
    np.testing.assert_array_equal(pruned, whole)
    for request, outcome in zip(requests, outcomes, strict=True):
        assert exact(outcome) == exact(generate(engine, without_speculation(request)))


def test_a_prompt_sends_none_of_the_heads_experts_to_a_gpu(tmp_path, monkeypatch, runners):  # noqa: F811
    files = PAIRS["mtp-in-deepseek4"].write(tmp_path, quantized=False)
    requests = [tiny_request(tiny_prompt(300), fixed("draft-mtp"), max_tokens=24)]
    uploads, decode_pairs = [], HeadRunner.decode_pairs

    def counted(*arguments):
        card.take_counts()
        logits = decode_pairs(*arguments)
        uploads.append(card.uploaded_experts)
        return logits

    monkeypatch.setattr(HeadRunner, "decode_pairs", counted)
    # A load would otherwise time from how many rows on uploads pay.
    monkeypatch.setattr("foredraft.loading.measure.uploads.upload_from", lambda *_: None)
    with simulated_gpu(2 << 30) as card:
        options = {"batch_invariant": None, "cpu_moe_layers": "all"}
        runs = drafted_with_and_without(monkeypatch, files, requests, **options)
        (*_, pruned), sent, (*_, whole) = next(runs), sum(uploads), next(runs)
        for resource in [*reversed(runners), *{runner.model for runner in runners}]:
            resource.close()
    np.testing.assert_array_equal(pruned, whole)
    assert sent == 0 < sum(uploads)
