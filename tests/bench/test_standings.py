from benchmarks.race.servers import OURS
from benchmarks.race.standings import report


def result(server, turn, speed, prompt_tokens=231, text="def mean"):
    key = {"row": "short", "round": turn, "server": server, "workload": "edits"}
    return key | {"speeds": {"edits": speed}, "prompt_tokens": prompt_tokens, "text": text}


def test_the_ratio_is_over_the_best_setting_and_counts_the_same_answers():
    results = [result(OURS, 0, 200), result("ik 1", 0, 50), result("ik 2", 0, 100)]
    results += [result("ik 2", 1, 25, text="Here"), result("ik 1", 1, 50), result(OURS, 1, 100)]
    results += [result("ik 2", 2, 100), result("ik 1", 2, 50), result(OURS, 2, 100)]

    assert report(results)[2:] == [
        "| short | edits | `ik 2` | 63.0 | 126.0 | 2.00 (1.00-4.00) | 3 | 2 |"
    ]


def test_an_answer_that_is_cut_elsewhere_is_the_same():
    results = [result(OURS, 0, 200), result("peer", 0, 100, text="def")]
    results += [result(OURS, 1, 200), result("peer", 1, 100, text="def mean(")]

    assert report(results)[2].endswith("| 2 | 2 |")


def test_a_peer_that_failed_or_had_another_prompt_is_left_out_by_name():
    failed = {"row": "short", "round": 0, "server": "gone", "workload": "edits", "error": "refused"}
    results = [result(OURS, 0, 200), result("own template", 0, 150, 232), result("fair", 0, 100)]

    assert report([*results, failed])[2:] == [
        "| short | edits | `fair` | 100.0 | 200.0 | 2.00 (2.00-2.00) | 1 | 1 |",
        "Left out: own template on short: its prompt had 232 tokens, not 231",
        "Left out: gone on short: refused",
    ]


def test_each_peer_and_each_of_foredrafts_own_settings_has_a_line():
    speeds = {OURS: 120, "ik 1": 50, "ik 2": 60, "llama-server": 40, f"{OURS} none": 80}
    results = [result(name, 0, speed) for name, speed in speeds.items()]
    drafting = result(f"{OURS} mtp-1", 0, 100) | {"speeds": {"decode": 100}, "draft_ms": 2.5}
    results[0]["speeds"]["decode"] = 120

    assert report([*results, drafting])[2:] == [
        "| short | edits | `ik 2` | 60.0 | 120.0 | 2.00 (2.00-2.00) | 1 | 1 |",
        "| short | edits | `llama-server` | 40.0 | 120.0 | 3.00 (3.00-3.00) | 1 | 1 |",
        "| short | edits | `foredraft none` | 80.0 | 120.0 | 1.50 (1.50-1.50) | 1 | 1 |",
        "| short | decode | `foredraft mtp-1` | 100.0 | 120.0 | 1.20 (1.20-1.20) | 1 | 1 |",
        "Drafting: foredraft mtp-1 on short: 2.50 ms a step (2.50-2.50)",
    ]
