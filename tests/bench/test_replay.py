import json

import pytest

from foredraft.bench.replay import choose_curve, replay_report
from foredraft.bench.targets import parse_configs
from foredraft.bench.traces import FLAT_CURVE, Trace, read_traces, saved_curve
from foredraft.contracts.errors import BenchError

TEXT = tuple(range(100))
TRACES = [
    Trace(workload="copy", prompt=TEXT, output=TEXT),
    Trace(workload="new", prompt=TEXT, output=range(200, 300)),
]


def ratios(curve):
    report = replay_report(TRACES, parse_configs(["none", "suffix"]), (curve, "it"), "none", None)
    assert report.simulated
    assert report.results[0].decode_speed.value == pytest.approx(1 / curve[0][1])
    return {r.workload: r.decode_ratio.value for r in report.results if r.label == "suffix"}


def test_copied_text_gains_as_far_as_the_curve_allows():
    flat, steep = ratios(((1, 100.0), (64, 110.0))), ratios(((1, 100.0), (64, 3250.0)))
    assert flat["copy"] > 8
    assert 1.2 < steep["copy"] < 2
    assert steep["new"] == pytest.approx(1, abs=0.03)


def test_without_a_measured_curve_the_flat_one_is_called_invented():
    curve, origin = choose_curve(None, TRACES, None)
    assert curve == FLAT_CURVE
    assert "invented" in origin


def test_a_model_drafter_cannot_be_replayed():
    with pytest.raises(BenchError, match="needs a draft model"):
        replay_report(TRACES, parse_configs(["draft-simple"]), (FLAT_CURVE, ""), "", None)


@pytest.mark.parametrize(
    "document",
    [
        [[4, 0.2], [1, 0.1]],
        {
            "default_model": "b",
            "models": [
                {"model_name": "a", "load": {"cost_curve": [[1, 9], [4, 9]]}},
                {"model_name": "b", "load": {"cost_curve": [[1, 0.1], [4, 0.2]]}},
            ],
        },
    ],
)
def test_a_curve_loads_from_pairs_or_from_saved_statistics(tmp_path, document):
    (tmp_path / "curve.json").write_text(json.dumps(document), encoding="utf-16")
    assert saved_curve(tmp_path / "curve.json") == ((1, 0.1), (4, 0.2))


@pytest.mark.parametrize("text", ["{}", "[[1, 0.1]]", "[[1, 0], [2, 1]]", "[[2, 1], [3, 1]]"])
def test_an_unusable_curve_is_refused(tmp_path, text):
    (tmp_path / "curve.json").write_text(text)
    with pytest.raises(BenchError, match=r"curve\.json"):
        saved_curve(tmp_path / "curve.json")


def test_a_file_of_prompts_is_not_taken_for_traces(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}')
    with pytest.raises(BenchError, match="line 1, is not a trace"):
        read_traces(tmp_path / "prompts.jsonl")
