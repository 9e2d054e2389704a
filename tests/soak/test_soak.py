import pytest

from benchmarks.soak.client import read_events
from benchmarks.soak.questions import questions
from benchmarks.soak.run import Soak


@pytest.mark.slow
def test_each_request_ends_whole_or_in_a_clear_error(tmp_path):
    disturbances = ("kill a model", "reload")
    report = Soak(tmp_path, requests=600, clients=6).run(disturbances)

    assert report.faults == []
    assert report.distinct_texts > 10
    assert report.outcomes.keys() >= {f"whole: {question.kind}" for question in questions(1)}
    assert report.outcomes.keys() >= {
        "client left",
        "bad input: clear error",
        "keys apart: cached prompt",
        "keys apart: stored response",
    }


def test_a_stream_that_just_stops_is_neither_whole_nor_an_error():
    ending = read_events(200, [{"choices": [{"delta": {"content": "ba"}, "finish_reason": None}]}])
    assert (ending.text, ending.whole, ending.error) == ("ba", False, "")
