from collections import Counter

import pytest

from foredraft.bench.workloads import BUNDLED, WARM_UP, load_prompts, select
from foredraft.contracts.errors import BenchError


def test_each_bundled_workload_has_six_distinct_prompts():
    prompts = load_prompts()
    assert Counter(prompt.workload for prompt in prompts) == dict.fromkeys(BUNDLED, 6)
    assert len({prompt.name for prompt in prompts}) == len(prompts)
    assert len({str(prompt.messages) for prompt in [*prompts, WARM_UP]}) == len(prompts) + 1


def test_workloads_are_chosen_in_any_spelling_and_limited():
    chosen = select(load_prompts(), ["Tool_Calls,prose"], 2)
    assert [prompt.workload for prompt in chosen] == ["tool-calls"] * 2 + ["prose"] * 2
    with pytest.raises(BenchError, match=r"'poems'.*edits"):
        select(load_prompts(), ["poems"], None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_loads_however_it_was_saved(tmp_path, encoding):
    lines = [
        '{"prompt": "café"}',
        "",
        '"café"',
        '{"question": "café", "workload": "maths"}',
        '{"turns": ["café", "more"], "category": "chat"}',
        '{"messages": [{"role": "user", "content": "café"}]}',
    ]
    path = tmp_path / "mine.jsonl"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    prompts = load_prompts([path])
    assert [prompt.workload for prompt in prompts] == ["mine", "mine", "maths", "chat", "mine"]
    assert all(prompt.messages == ({"role": "user", "content": "café"},) for prompt in prompts)


@pytest.mark.parametrize(
    ("text", "fault"),
    [("", "no prompts"), ('"a"\n{', "line 2, is not valid"), ('{"x": 1}', "line 1, holds no")],
)
def test_a_bad_file_names_its_fault(tmp_path, text, fault):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(BenchError, match=fault):
        load_prompts([tmp_path / "bad.jsonl"])


@pytest.mark.parametrize(
    ("name", "count"), [("spec-bench", 480), ("humaneval", 164), ("gsm8k-first-200", 200)]
)
def test_public_prompt_sets_load(public_data, name, count):
    assert len(load_prompts([public_data / "prompts" / f"{name}.jsonl"])) == count


def test_a_legacy_code_page_is_refused_with_its_line(tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_bytes('"tea"\n"café"'.encode("cp1252"))
    with pytest.raises(BenchError, match=r"mine\.jsonl is not UTF-8 text: line 2"):
        load_prompts([path])
