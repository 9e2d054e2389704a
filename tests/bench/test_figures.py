"""The figures, from streams whose clock is written by hand."""

from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.bench.chart import chart
from foredraft.bench.client import Stream
from foredraft.bench.estimates import with_interval
from foredraft.bench.live import Sample, Turn
from foredraft.bench.reply import read_reply
from foredraft.bench.report import Report
from foredraft.bench.results import summarise
from foredraft.bench.workloads import Prompt
from foredraft.contracts.errors import BenchError
from tests.bench.mock_server import FINISH, delta, events, usage

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}


def reply_from(*timed_chunks):
    reads = tuple((100 + seconds, events(chunk)[0]) for seconds, chunk in timed_chunks)
    return read_reply(Stream(100, reads))


def turn(label, name, decode_seconds, workload="edits", **last_chunk):
    end = 0.5 + decode_seconds
    reply = reply_from((0.5, delta("a")), (end, FINISH), (end, usage(11) | last_chunk))
    return Turn(label, workload, end, (Sample(Prompt(workload, name, ()), 0, reply),))


def test_tokens_are_timed_alike_whether_or_not_they_share_a_chunk():
    start, end = [(0.1, ROLE), (1, delta("a"))], [(3, FINISH), (9, usage(5))]
    together = reply_from(*start, (2, delta("bcd")), *end)
    apart = reply_from(*start, *((2, delta(text)) for text in "bcd"), *end)
    for reply in (together, apart):
        assert (reply.text, reply.first_token_seconds, reply.decode_speed) == ("abcd", 1, 2)
        assert sorted(reply.token_gaps) == [0, 0, 1, 1]


@given(st.lists(st.integers(0, 300), max_size=8), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_reads_the_same_at_any_split(cuts, newline):
    data = b": ping\n\n" + b"".join(events(delta("é"), delta("b"), FINISH, usage(3)))
    data = (data.replace(rb"\u00e9", "é".encode()) + b"data: [DONE]\n\n").replace(b"\n", newline)
    edges = sorted(cuts)
    reads = tuple((1.0, data[a:b]) for a, b in zip([0, *edges], [*edges, None], strict=True))
    reply = read_reply(Stream(0, reads))
    assert (reply.text, reply.completion_tokens) == ("éb", 3)


@pytest.mark.parametrize(
    ("chunks", "fault"),
    [
        ([delta("a")], "without a finish_reason"),
        ([delta("a"), FINISH], "no usage"),
        ([delta("a"), {"error": {"message": "it died"}}], "it died"),
        ([{"choices": 3}], "malformed"),
    ],
)
def test_a_broken_stream_is_a_failure_and_not_a_figure(chunks, fault):
    with pytest.raises(BenchError, match=fault):
        reply_from(*((1, chunk) for chunk in chunks))


def test_the_ratio_pairs_each_prompt_with_its_baseline():
    turns = [turn("off", "a", 1), turn("on", "a", 0.5), turn("off", "b", 4), turn("on", "b", 2)]
    off, on = summarise([*turns, turn("off", "unpaired", 2)], ["off", "on"], "off")
    assert off.decode_ratio is None
    assert (on.decode_ratio.low, on.decode_ratio.high) == pytest.approx((2, 2))
    assert vars(on.decode_speed) == pytest.approx({"value": 10, "low": 5, "high": 20})
    assert (on.pooled_decode_speed, on.prefill_speed, on.throughput) == (8, 100, 22 / 3.5)
    assert (on.time_to_first_token.median_ms, on.same_text) == (500, 1)
    assert on.throughput_ratio is None
    assert summarise(turns, ["off", "on"], "off")[1].throughput_ratio == pytest.approx(6 / 3.5)


def test_the_interval_is_students():
    estimate = with_interval([1.0, 2.0, 4.0])
    assert (estimate.low, estimate.high) == pytest.approx((0.358, 11.18), rel=0.01)


def test_acceptance_is_pooled_over_requests():
    def report(drafts, positions, overhead):
        counts = {"drafts": drafts, "draft_tokens": 2 * drafts, "accepted_tokens": sum(positions)}
        return {**counts, "accepted_per_position": positions, "overhead_ratio": overhead}

    turns = [
        turn("on", "a", 1, speculation=report(4, [3, 2], 0.4)),
        turn("on", "b", 3, speculation=report(1, [1], 0.0)),
        turn("peer", "a", 1, timings={"draft_n": 8, "draft_n_accepted": 2}),
    ]
    ours, peers = (result.drafting for result in summarise(turns, ["on", "peer"], "on"))
    assert (ours.acceptance_rate, ours.acceptance_length) == (0.6, 2.2)
    assert (ours.acceptance_by_position, ours.overhead_ratio) == ((0.8, 0.4), 0.1)
    assert (peers.acceptance_rate, peers.overhead_ratio) == (0.25, None)


def test_the_chart_is_to_scale_and_its_labels_stay_text():
    label = "<script>&\x07"
    turns = [turn("off", "a", 2, "<b>"), turn(label, "a", 1, "<b>")]
    svg = ElementTree.fromstring(
        chart(Report("Title", False, "off", {}, summarise(turns, ["off", label], "off")))
    )
    assert {"<script>& ", "<b>", "10.0 (2.00×)"} <= set(svg.itertext())
    _, slow, fast = (bar.get("width") for bar in svg.findall("{*}rect"))
    assert float(fast) == 2 * float(slow)
