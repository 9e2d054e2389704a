import httpx

from benchmarks.soak import Soak, read_stream, serving


def test_each_request_ends_whole_or_in_a_clear_error(tmp_path, small_model, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with serving(small_model, threads=1) as http:
        report = Soak(http, requests=80, clients=8, kills=1).run()

    assert report.faults == []
    assert report.restarts == 1
    assert report.distinct_answers > report.questions / 2
    assert {"client left", "bad input: clear error"} < report.outcomes.keys()
    assert sum(outcome.startswith("whole answer") for outcome in report.outcomes) == 8


def test_a_stream_that_just_stops_is_neither_whole_nor_an_error():
    chunk = 'data: {"choices": [{"delta": {"content": "plum"}, "finish_reason": null}]}\n\n'
    ending = read_stream(httpx.Response(200, text=chunk))
    assert (ending.text, ending.whole, ending.error) == ("plum", False, "")
