import json

import pytest
from llguidance import LLParserLimits

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.sampling import constraint
from foredraft.sampling.grammar import check_grammar
from foredraft.sampling.grammar_tokenizer import tokenizer_for
from tests.sampling.fakes import (
    VOCABULARY,
    ByteVocabulary,
    favouring,
    ids,
    random_rows,
    sample_all,
    sampler,
)

SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"finished": {"type": "boolean"}, "colour": {"enum": ["red", "grün"]}},
        "required": ["finished", "colour"],
        "additionalProperties": False,
    }
)


def constrained(kind, source, starts_after=None, vocabulary=VOCABULARY, **request):
    grammar = Grammar(kind, source, "response_format", starts_after)
    check_grammar(grammar)
    return sampler(vocabulary=vocabulary, request={"grammar": grammar, **request})


def write(live, tokens):
    return sample_all(live, map(favouring, tokens))


def text_until_the_end(live, rows, vocabulary=VOCABULARY):
    text = b""
    for row in rows:
        token = live.sample(row).token
        if token in vocabulary.end_tokens:
            return text.decode()
        text += vocabulary.pieces[token]
    raise AssertionError(f"No end after {text!r}")


@pytest.mark.parametrize("seed", range(5))
def test_random_logits_write_json_that_fits_the_schema(seed):
    text = text_until_the_end(constrained("json_schema", SCHEMA), random_rows(300, seed=seed))
    value = json.loads(text)
    assert isinstance(value.pop("finished"), bool)
    assert value in ({"colour": "red"}, {"colour": "grün"})


def test_a_real_vocabulary_writes_json_and_forces_its_own_tokens(small_model):
    vocabulary = LlamaVocabulary.open(small_model)
    rows = random_rows(120, len(vocabulary.pieces))
    live = constrained("json_schema", SCHEMA, vocabulary=vocabulary)
    assert list(json.loads(text_until_the_end(live, rows, vocabulary))) == ["finished", "colour"]
    live = constrained("lark", 'start: "Hello there, world"', vocabulary=vocabulary)
    assert live.forced() == vocabulary.encode("Hello there, world")


def test_gbnf_is_understood():
    live = constrained("gbnf", 'root ::= ("yes" | "no") [0-9]{2}')
    text = text_until_the_end(live, random_rows(9))
    assert text[:-2] in ("yes", "no")
    assert text[-2:].isdigit()


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\n "])
def test_json_cannot_stall_in_whitespace(space):
    assert constrained("json_schema", "{}").permitted(ids("[" + space * 100)) < 5


def test_json_may_be_indented_and_escaped():
    tokens = ids(json.dumps({"a": [1, {"b": "é"}]}, indent=4))
    assert constrained("json_schema", "{}").permitted(tokens) == len(tokens)


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json_schema", '{"not": {"type": "null"}, "x-guidance": {"lenient": true}}', "not"),
        ("json_schema", '{"$ref": "#/missing"}', "missing"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ("json_schema", "[]", "must be an object"),
        ("json_schema", "{", "Expecting"),
        ("json_schema", "[" * 100_000, "recursion"),
        ("gbnf", 'word ::= "a"', "root"),
        ("lark", "start: missing", "missing"),
        ("lark", 'start: "\ud800"', "surrogate"),
    ],
    ids=range(10),
)
def test_what_cannot_be_compiled_is_refused_by_name(kind, source, cause):
    grammar = Grammar(kind, source, "tools[0]")
    for attempt in (check_grammar, lambda grammar: sampler(request={"grammar": grammar})):
        with pytest.raises(InvalidRequestError, match=rf"tools\[0\] cannot be .*{cause}") as error:
            attempt(grammar)
        assert error.value.param == "tools[0]"


def test_a_matcher_that_fails_midway_fails_the_request(monkeypatch):
    limits = LLParserLimits(max_lexer_states=20, precompute_large_lexemes=False)
    monkeypatch.setattr(constraint, "LIMITS", limits)
    live = constrained("lark", "start: /[ab]{200}/")
    write(live, ids("a"))
    with pytest.raises(InvalidRequestError, match="could not be held to response_format"):
        write(live, ids("a" * 199))


def test_a_grammar_with_no_sentence_fails_the_request():
    with pytest.raises(InvalidRequestError):
        write(constrained("lark", 'start: start "a"'), ids("aa"))


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_complete_grammar_allows_only_end_tokens(ignore_eos):
    live = constrained("lark", 'start: "a"', ignore_eos=ignore_eos)
    assert live.permitted(ids("a", "<|stop|>")) == 2
    assert set(write(live, ids("aaaa"))[1:]) <= VOCABULARY.end_tokens
    assert write(live, ids("<|stop|>")) == ids("<|stop|>")


def test_ignore_eos_prefers_what_the_grammar_still_allows():
    live = constrained("lark", "start: /a+/", ignore_eos=True)
    assert write(live, ids("a", "<|end|>")) == ids("aa")


def test_control_tokens_can_be_named_and_are_not_text():
    live = constrained("lark", "start: <|call|> /.+/ <|stop|>")
    assert live.permitted(ids("<|call|>", "x", "<|stop|>")) == 3
    assert live.permitted(ids("<|call|>", "<|answer|>")) == 1
    assert live.permitted(list(b"<|call|>")) == 0
    assert write(live, ids("x", "x", "<|stop|>")) == ids("<|call|>", "x", "<|stop|>")


def test_looking_ahead_changes_nothing():
    live = constrained("lark", 'start: "key=" /[0-9]/')
    for _ in range(2):
        assert live.forced() == ids("key=")
        assert live.permitted(ids("key=x")) == 4
        assert live.sample_draft(favouring(ord("x")), ids("key="))[0] in b"0123456789"
    assert write(live, ids("xxxx7")) == ids("key=7")


@pytest.mark.parametrize(
    "opening",
    [("</think>", "{"), ("<", "</", "think", ">", "\n\n{"), ("</", "think", ">{")],
    ids=["one token", "spanning tokens", "ending inside a token"],
)
def test_the_grammar_starts_right_after_the_closing_tag(opening):
    live = constrained("json_schema", SCHEMA, "</think>")
    tokens = ids("free </thin text", *opening)
    assert live.forced() == []
    assert live.permitted(tokens + ids('"fix')) == len(tokens) + 3
    assert write(live, tokens + ids('"xx')) == tokens + ids('"fi')


def test_a_token_may_not_run_past_the_tag_into_forbidden_text():
    live = constrained("json_schema", SCHEMA, "</think>")
    assert live.permitted(ids(">!", "</", "think", ">!")) == 3
    assert write(live, ids(">!", "</", "think", ">!"))[3] != ids(">!")[0]


def test_a_quoted_closing_tag_does_not_start_the_grammar():
    live = constrained("lark", 'start: "yes"', "</think>")
    thought = ids("a `</think>` b</think>")
    assert write(live, thought + ids("no")) == thought + ids("ye")


def test_the_tag_may_be_a_control_token():
    live = constrained("lark", 'start: "yes"', "<|answer|>")
    assert write(live, ids("no", "<|answer|>", "no")) == ids("no", "<|answer|>", "ye")


def test_a_tokenizer_that_adds_a_leading_space_forces_the_exact_text():
    class Spacing(ByteVocabulary):
        def encode(self, text, *, special=False):
            return super().encode(" " + text)

    assert constrained("lark", 'start: "key"', vocabulary=Spacing()).forced() == ids("key")


def test_the_tokenizer_is_built_once_for_a_vocabulary():
    assert tokenizer_for(VOCABULARY, "grammar") is tokenizer_for(VOCABULARY, "grammar")
