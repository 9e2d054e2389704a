"""A drafter that raises takes only itself down, and says so."""

import pytest

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from tests.heads.pairs import PAIRS
from tests.support.scripted_model import ScriptedRunner, babbler, drain, generate, scripted_engine
from tests.support.tiny_engines import exact, fixed, load_tiny, tiny_request, without_speculation
from tests.support.tiny_models import tiny_prompt

HOOKS = ("begin", "propose", "observe", "end", "work_while_idle", "close")


def fail(*_, **__):
    raise KeyError("a secret")


def warnings_of(engine):
    engine.stats()
    return " ".join(engine.info.degraded)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", ["suffix", "learned"])
def test_requests_go_on_past_an_exception_in_any_hook(name, hook, caplog):
    def answers(engine):
        for seed in range(2):
            sampling = SamplingConfig(seed=seed)
            engine.submit(GenerationRequest(str(seed), tuple(b"abcabc"), sampling, None, 60))
        outcomes = drain(engine)
        while engine.work_while_idle():
            pass
        engine.close()
        return {key: exact(outcome) for key, outcome in outcomes.items()}

    engine = scripted_engine(ScriptedRunner(babbler()))
    (drafter,) = engine.speculator.select(SpeculativeConfig(spec_type=name))
    setattr(drafter, hook, fail)
    assert answers(engine) == answers(scripted_engine(ScriptedRunner(babbler())))
    assert f"{name} failed with KeyError" in warnings_of(engine)
    assert "a secret" in caplog.text
    assert "a secret" not in warnings_of(engine)


@pytest.mark.parametrize(
    ("owner", "method"),
    [(AuxHiddenStates, "read"), (HeadRunner, "decode_pairs"), (HeadRunner, "truncate")],
)
def test_a_head_that_failed_drafts_again_for_the_next_request(tmp_path, owner, method):
    pair = PAIRS["eagle3-llama"]
    engine = load_tiny(*pair.write(tmp_path))
    request = tiny_request(tiny_prompt(40), fixed(pair.kind))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, fail)
        outcome = generate(engine, request)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
    assert "failed with KeyError" in warnings_of(engine)
    assert generate(engine, tiny_request(tiny_prompt(50), fixed(pair.kind))).drafted.accepted_tokens
