"""MTP, EAGLE-3, DFlash and DSpark heads draft well, and change nothing."""

import numpy as np
import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import Guidance
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from tests.heads.pairs import PAIRS, Pair
from tests.sampling.cases import accepted_and_rejected
from tests.support.scripted_model import generate
from tests.support.tiny_engines import exact, fixed, load_tiny, tiny_request, without_speculation
from tests.support.tiny_heads import block_head
from tests.support.tiny_models import tiny_prompt, write_tiny_model
from tests.support.tiny_vocabulary import WORDS

CHANCE = 1 / len(WORDS)


@pytest.fixture(scope="module")
def engine(files):
    return load_tiny(*files)


def test_auto_recognises_the_head(engine, pair):
    assert engine.info.drafters == ("suffix", "learned", pair.kind)
    assert engine.info.degraded == ()


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_output_is_unchanged_under_every_schedule(engine, pair, files, temperature):
    prompt = tiny_prompt(520)
    headless = load_tiny(files[0], speculation={"spec_type": "none"})
    expected = exact(generate(headless, tiny_request(prompt, None, temperature)))
    for schedule in ("measured", "heuristic", "fixed"):
        speculation = SpeculativeConfig(spec_type=pair.kind, schedule=schedule, draft_max=6)
        outcome = generate(engine, tiny_request(prompt, speculation, temperature))
        assert accepted_and_rejected(outcome.finished.speculation.by_drafter[pair.kind])
        assert exact(outcome) == expected


def test_the_output_is_unchanged_with_guidance_on_a_prompt_of_one_token(engine, pair):
    guidance = Guidance(1.2, (0,))
    request = tiny_request(tiny_prompt(1), fixed(pair.kind), guidance=guidance)
    outcome = generate(engine, request)
    assert accepted_and_rejected(outcome.drafted)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))


def test_features_are_aligned(engine, pair, monkeypatch):
    def drafted():
        request = tiny_request(tiny_prompt(600), fixed(pair.kind, 3), max_tokens=80)
        return generate(engine, request).drafted

    aligned = drafted()
    assert len(aligned.accepted_per_position) == 3
    assert aligned.accepted_per_position[0] / aligned.drafts > 5 * CHANCE
    assert aligned.accepted_per_position[2] > aligned.accepted_per_position[0] / 2

    read, previous = AuxHiddenStates.read, []

    def one_position_late(aux, rows):
        features = read(aux, rows)
        late = np.vstack([previous.pop() if previous else features[0], features[:-1]])
        previous.append(features[-1])
        return late

    monkeypatch.setattr(AuxHiddenStates, "read", one_position_late)
    late = drafted()
    assert late.accepted_tokens / late.drafts < 2 * CHANCE


def test_each_mtp_layer_goes_on_from_the_last_row_where_the_graph_returns_all_rows(tmp_path):
    engine = load_tiny(*Pair("draft-mtp", "hy_v3", None).write(tmp_path))
    request = tiny_request(tiny_prompt(40), fixed("draft-mtp", 4), max_tokens=120)
    accepted = generate(engine, request).drafted.accepted_per_position
    assert len(accepted) == 4
    assert accepted[-1] > accepted[0] / 3


def test_a_head_stops_below_draft_p_min(engine, pair):
    speculation = fixed(pair.kind).model_copy(update={"draft_p_min": 1.0})
    assert generate(engine, tiny_request(tiny_prompt(40), speculation, 1)).drafted.drafts == 0


def test_draft_p_min_reads_dsparks_confidence_head(tmp_path):
    """The tokens themselves are as sure in both files."""

    def drafts(bias):
        main, head = write_tiny_model(tmp_path, "llama"), block_head(dspark=True)
        head.tensors["conf_proj.bias"] = np.full(1, bias)
        engine = load_tiny(main, head.write(tmp_path / f"{bias}.gguf"))
        speculation = fixed("draft-dspark").model_copy(update={"draft_p_min": 0.5})
        return generate(engine, tiny_request(tiny_prompt(40), speculation)).drafted.drafts

    assert drafts(-9) == 0 < drafts(9)


@pytest.mark.parametrize("name", ["eagle3-llama", "dflash-llama"])
def test_a_head_offers_its_second_choices_as_a_tree(name, tmp_path, monkeypatch):
    engine, trees = load_tiny(*PAIRS[name].write(tmp_path)), []
    keep_branch = engine.kv_cache.runner.keep_branch

    def recorded(entry, path):
        trees.append(entry)
        keep_branch(entry, path)

    monkeypatch.setattr(engine.kv_cache.runner, "keep_branch", recorded)
    request = tiny_request(tiny_prompt(40), SpeculativeConfig(spec_type=PAIRS[name].kind), 1)
    outcome = generate(engine, request)
    assert trees
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
