import pytest

from benchmarks.race.waits import recorder
from benchmarks.race.waits.replay import figures
from foredraft.chat.conversation import Conversation, Message, Tool

TURNS, SUBTASK = recorder.SCRIPT["turns"], recorder.SCRIPT["subtasks"][0]
CALL = (Message("assistant"), Message("tool", "output"))


def step(agent, *messages):
    return recorder.step_of(agent, Conversation(messages, (Tool("bash"),)))


def test_each_task_is_followed_from_its_own_question():
    first, second = (Message("user", f"A reminder.\n{turn['say']}") for turn in TURNS[:2])
    assert step("claude", first) == TURNS[0]["steps"][0]
    assert step("claude", first, *CALL, *CALL) == TURNS[0]["steps"][2]
    assert step("claude", first, *CALL, second, *CALL) == TURNS[1]["steps"][1]
    assert step("codex", first, *CALL, second, *CALL, *CALL) == TURNS[1]["steps"][1]
    assert step("claude", Message("user", SUBTASK["say"])) == SUBTASK["steps"][0]


@pytest.mark.parametrize("title_first", [False, True])
def test_the_cold_start_counts_in_the_total_and_is_not_the_worst_turn(title_first):
    cold, title, later = (
        {"turn": turn, "seconds": seconds, "computed": computed}
        for turn, seconds, computed in ((0, 40, 8000), (0, 2, 500), (3, 50, 9000))
    )
    requests = [title, cold, later] if title_first else [cold, title, later]
    assert figures(requests) == ["92.0", "52.0", "50.0", "17,500", "9,500", "9,000"]


def test_a_run_may_stop_after_its_cold_start():
    requests = [{"turn": 0, "seconds": 2, "computed": 500}]
    assert figures(requests) == ["2.0", "0.0", "0.0", "500", "0", "0"]
