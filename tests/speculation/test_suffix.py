import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.speculation.drafters.lookup import corpus as history
from foredraft.speculation.drafters.lookup.corpus import Corpus, gram_hashes
from foredraft.speculation.drafters.lookup.matches import SIZES, Matcher
from tests.support.reciter import Reciter
from tests.support.scripted_model import END

# Token ids that stand for distinct words, so that a match can only be the intended one.
FILE = list(range(257, 357))
NEW = list(range(500, 520))


def undrafted(outcome):
    return [index for index, token in enumerate(outcome.tokens) if token.source == "model"]


@given(st.lists(st.lists(st.integers(0, 3), max_size=150), min_size=1, max_size=12))
def test_the_index_lists_every_occurrence_however_the_tokens_arrived(parts):
    corpus, tokens = Corpus(SIZES), []
    for part in parts:
        corpus.extend(part)
        corpus.update_index()
        tokens += part
    for level, value in enumerate(gram_hashes(tokens, len(tokens), SIZES)):
        size = SIZES[level]
        found = corpus.occurrences(level, value, len(tokens))
        assert [p for p in found if tokens[p - size : p] == tokens[-size:]] == [
            p
            for p in range(len(tokens) - 1, size - 1, -1)
            if tokens[p - size : p] == tokens[-size:]
        ]


@given(st.lists(st.integers(0, 5), min_size=2, max_size=60), st.integers(0, 40))
def test_the_first_match_is_the_longest(start, repeated):
    tokens = [*start, 9, *start[:repeated]]

    def length(position):
        pairs = zip(tokens[:position][::-1], tokens[::-1], strict=False)
        return next((i for i, (a, b) in enumerate(pairs) if a != b), position)

    matcher = Matcher(tokens, None)
    matcher.open_output(len(tokens))
    found = [match.length for match in matcher.matches()]
    assert found[:1] == [n for n in [max(map(length, range(len(tokens))))] if n]


@pytest.mark.parametrize(
    ("edit", "removed"), [(NEW[:1], 1), (NEW[:5], 0), ([], 7), (NEW[:4], 12), (NEW, 1)]
)
def test_a_copy_resumes_within_three_tokens_of_an_edit(edit, removed):
    answer = [*FILE[:40], *edit, *FILE[40 + removed :]]
    config = SpeculativeConfig(draft_max=40)
    outcome = Reciter().answer([*FILE, 10], answer, speculation=config)
    after = [index - 40 - len(edit) for index in undrafted(outcome) if index >= 40 + len(edit)]
    # A draft also ends with one token of the model's own, wherever it runs out.
    assert len([index for index in after if index < 8]) <= 3
    assert outcome.drafted.accepted_tokens > 0.65 * len(answer)


def test_after_an_edit_the_copy_is_preferred_to_a_later_occurrence_of_the_same_token():
    decoys = [token for other in NEW[2:10] for token in (FILE[41], other)]
    answer = [*FILE[:40], NEW[0], NEW[1], *FILE[41:]]
    config = SpeculativeConfig(schedule="fixed", draft_max=40)
    outcome = Reciter().answer([*FILE, *decoys, 10], answer, speculation=config)
    assert 43 not in undrafted(outcome)


@pytest.mark.parametrize("schedule", ["measured", "fixed"])
def test_a_draft_stops_before_an_end_token(schedule):
    config = SpeculativeConfig(schedule=schedule, draft_max=40)
    outcome = Reciter().answer([*FILE[:30], END, *FILE[30:], 10], FILE[:30], speculation=config)
    assert 25 < outcome.drafted.accepted_tokens <= outcome.drafted.draft_tokens < 30


SOURCE = "".join(f'{"abcdefghijkl"[n] * 2}="{"mnopqrstuvwx"[n]}"\n' for n in range(12))


@pytest.mark.parametrize("number", ["{:6}\t", "{:>4}→", "{:05}| ", "{} | ", "L{}: "])
def test_a_file_is_drafted_without_its_line_numbers(number):
    lines = SOURCE.splitlines(keepends=True)
    prompt = "".join(number.format(n) + line for n, line in enumerate(lines, 1))
    outcome = Reciter().answer(prompt.encode(), SOURCE.encode())
    assert len(undrafted(outcome)) < len(lines)


def test_a_file_is_drafted_as_it_stands_inside_a_json_string():
    opening = '{"text": '
    outcome = Reciter().answer(SOURCE.encode(), (opening + json.dumps(SOURCE)).encode())
    assert len(undrafted(outcome)) < len(opening) + 14


def test_a_json_string_is_drafted_without_its_escapes():
    outcome = Reciter().answer(json.dumps({"file": SOURCE}).encode(), SOURCE.encode())
    assert len(undrafted(outcome)) < 12


def test_a_prediction_is_drafted_and_counted():
    answer = [*FILE[:50], *NEW[:3], *FILE[60:]]
    outcome = Reciter().answer(b"go", answer, prediction=tuple(FILE))
    assert outcome.drafted.accepted_tokens > 75
    assert outcome.finished.accepted_prediction_tokens == 90
    assert outcome.finished.rejected_prediction_tokens == 10


def test_hints_are_drafted():
    outcome = Reciter().answer(b"go", NEW, hints=(tuple(NEW),))
    assert outcome.drafted.accepted_tokens > 14


@pytest.mark.parametrize("spec_type", ["suffix", "ngram-mod"])
@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"use_history": False}, {}, False),
        ({}, {"use_history": False}, False),
    ],
)
def test_earlier_outputs_are_drafted_only_within_one_salt(spec_type, first, second, shared):
    server, config = Reciter(), SpeculativeConfig(spec_type=spec_type)
    server.answer(b"one", FILE, speculation=config, **first)
    again = server.answer(b"two", FILE, speculation=config, **second).drafted
    assert again.accepted_tokens > 60 if shared else again.draft_tokens == 0


def test_history_keeps_only_its_latest_tokens_and_salts():
    kept = history.History(SIZES)
    for scope in range(20):
        kept.add(str(scope), FILE)
    for _ in range(30):
        kept.add("19", list(range(10_000)))
    assert kept.of("0") is None
    assert 10_000 < len(kept.of("19")) <= 120_000
