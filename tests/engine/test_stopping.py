"""What may end a reply, and what it may hold, with drafts that run past each rule."""

import pytest

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest, Grammar
from tests.support.scripted_model import (
    END,
    ByteVocabulary,
    ScriptedRunner,
    generate,
    reciter,
    scripted_draft_model,
    scripted_engine,
)

BLACK, A = 257, ord("a")
ANSWER = [*b"The ", BLACK, *b" cat sat."]


def answer(**fields):
    """The model recites, and writes "_" where it may not."""

    def model(context):
        row = reciter(1, ANSWER, size=258)(context)
        row[ord("_")] = -1
        return row

    def run(spec_type):
        drafters = [scripted_draft_model(model, size=258)]
        vocabulary = ByteVocabulary([b"black"])
        engine = scripted_engine(ScriptedRunner(model), vocabulary, drafters=drafters)
        speculation = SpeculativeConfig(spec_type=spec_type, schedule="fixed", draft_max=8)
        sampling = SamplingConfig(temperature=0)
        return generate(engine, GenerationRequest("r", (1,), sampling, speculation, 20, **fields))

    drafted, plain = run("draft-simple"), run("none")
    assert drafted.drafted.accepted_tokens
    assert (drafted.text, drafted.ids) == (plain.text, plain.ids)
    return drafted


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_tokens": {A}}, "The black c"),
        ({"stop_tokens": {A}, "include_stop": True}, "The black ca"),
        ({"stop_tokens": {A}, "stop": ("cow",)}, "The black c"),
        ({"stop_tokens": {A}, "ignore_eos": True}, "The black c"),
        ({"stop_tokens": {END}, "ignore_eos": True}, "The black cat sat."),
        ({"stop": ("la",), "include_stop": True}, "The bla"),
        ({"min_tokens": 17}, "The black cat sat.___"),
        ({"min_tokens": 8, "stop_tokens": {A}}, "The black c_t s"),
        ({"min_tokens": 8, "stop": ("a",)}, "The black cat s"),
        ({"min_tokens": 8, "stop": ("at",)}, "The black c"),
        ({"min_tokens": 9, "grammar": Grammar("lark", 'start: "The"', "grammar")}, "The"),
        ({"bad_words": (tuple(b"cat"), (BLACK,))}, "The _ ca_ sat."),
        ({"bad_words": ((1, ord("T")),)}, "The black cat sat."),
        ({"allowed_tokens": {*b"The_t", END}}, "The_____t___t_"),
    ],
)
def test_the_reply_ends_and_reads_as_vllm_has_it(fields, text):
    outcome = answer(**fields)
    assert (outcome.text, outcome.finished.reason) == (text, "stop")


def test_a_stop_token_is_counted_and_named():
    outcome = answer(stop_tokens={A})
    assert (outcome.ids[-1], outcome.finished.stop) == (A, "a")
    assert outcome.finished.completion_tokens == len(outcome.ids) == 8
