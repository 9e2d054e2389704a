import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest, Reasoning
from tests.support.scripted_model import (
    END,
    ByteVocabulary,
    ScriptedRunner,
    babbler,
    generate,
    reciter,
    scripted_draft_model,
    scripted_engine,
)

THINK = Reasoning("<think>", ("</think>",))


def recited(pieces, **fields):
    """The model writes each piece as one token."""
    vocabulary = ByteVocabulary([piece.encode() for piece in pieces])
    answer = [END if piece == "<end>" else 257 + n for n, piece in enumerate(pieces)]
    engine = scripted_engine(ScriptedRunner(reciter(1, answer, 257 + len(pieces))), vocabulary)
    return generate(engine, GenerationRequest("a", (1,), SamplingConfig(temperature=0), **fields))


@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        ("\n<think>a. b\n</think>\n\nc. d", THINK, "\n<think>a. b\n</think>\n\nc"),
        ("a. b</think>c\nd", Reasoning("", ("</think>",)), "a. b</think>c"),
        ("<thin. b", THINK, "<thin"),
        (" \nb", THINK, " "),
        ("a. <think>b</think>", THINK, "a"),
        ("<thi", THINK, "<thi"),
    ],
)
@given(cuts=st.sets(st.integers(1, 30)))
def test_stop_strings_apply_to_the_answer_however_it_is_split(written, reasoning, text, cuts):
    edges = [0, *sorted(cut for cut in cuts if cut < len(written)), len(written)]
    pieces = [written[start:end] for start, end in itertools.pairwise(edges)]
    assert recited(pieces, reasoning=reasoning, stop=(".", "\n")).text == text


def test_an_end_token_that_closes_the_reasoning_does_not_end_the_answer():
    reasoning = Reasoning("", ("<end>",))
    outcome = recited(["a", "<end>", "b", "<end>", "c"], reasoning=reasoning, spelled_tokens={END})
    assert (outcome.text, outcome.finished.completion_tokens) == ("a<end>b", 4)


@pytest.mark.parametrize("budget", [0, 1, 17])
def test_a_budget_closes_the_reasoning_at_the_same_token_whatever_is_drafted(budget):
    model, reasoning = babbler(), Reasoning("", ("</t>",), budget, tuple(b"\n</t>"))
    texts = []
    for config in ({"spec_type": "none"}, {"schedule": "fixed", "draft_max": 8}):
        engine = scripted_engine(ScriptedRunner(model), drafters=[scripted_draft_model(model)])
        request = GenerationRequest(
            "a", (97,), SamplingConfig(seed=1), SpeculativeConfig(**config), 40, reasoning=reasoning
        )
        texts.append((outcome := generate(engine, request)).text)
    assert outcome.drafted.accepted_tokens > 20
    assert texts[0] == texts[1] and texts[0].count("</t>") == 1
    assert texts[0].index("\n</t>") == budget


def test_a_budget_that_ends_at_an_opening_quote_still_closes_the_reasoning():
    reasoning = Reasoning("", ("</t>",), 3, tuple(b"</t>"))
    assert recited(["a", " ", "`", *"bcdefg"], reasoning=reasoning).text == "a `\n</t>g"


def test_a_budget_leaves_short_or_absent_reasoning_alone():
    reasoning = Reasoning("<think>", ("</think>",), 3, tuple(b"</think>"))
    for pieces in (["<think>", "a", "</think>", *"bcdef"], [*"abcdef"]):
        assert recited(pieces, reasoning=reasoning).text == "".join(pieces)
