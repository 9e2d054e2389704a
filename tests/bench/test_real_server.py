"""The command as a user runs it, on SmolLM2-135M."""

import json
import os
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from foredraft.bench.traces import read_traces
from foredraft.llama.vocabulary import LlamaVocabulary
from tests.support.server import write_recipe


def bench(home, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "foredraft.cli.main", "bench", *map(str, arguments)],
        env=os.environ | {"FOREDRAFT_HOME": str(home), "HF_HUB_OFFLINE": "1"},
        cwd=home,
        capture_output=True,
        text=True,
    )


def test_a_model_is_served_compared_recorded_and_replayed(tmp_path, small_model):
    recipe = write_recipe(tmp_path, "small", small_model, speculative_config={"schedule": "fixed"})
    options = ["--workload=edits", "--limit=1", "--max-tokens=24", "--record=traces.jsonl"]
    live = bench(tmp_path, recipe, *options, "--chart=chart.svg", "--json=-")
    assert live.returncode == 0, live.stderr
    report = json.loads(live.stdout)
    none, auto = report["results"]
    assert (none["label"], auto["label"], report["warnings"]) == ("none", "auto", [])
    assert none["drafting"]["acceptance_rate"] is None
    assert auto["drafting"]["acceptance_rate"] > 0
    assert auto["decode_ratio"]["value"] > 0
    assert "auto" in (tmp_path / "chart.svg").read_text()
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    assert not any(str(recipe) in command for command in commands)

    (trace,) = read_traces(tmp_path / "traces.jsonl")
    pieces = LlamaVocabulary.open(small_model).pieces
    assert (
        b"".join(pieces[token] for token in trace.output).decode() == report["requests"][1]["text"]
    )
    replayed = bench(tmp_path, recipe, "--replay=traces.jsonl", "--config=suffix")
    assert replayed.returncode == 0, replayed.stderr
    assert "Simulated: 1 traces replayed against the cost curve recorded" in replayed.stdout


@pytest.mark.slow
def test_the_learned_drafter_is_taught_and_timed_and_leaves_nothing_on_disk(tmp_path, small_model):
    recipe = write_recipe(tmp_path, "small", small_model)
    # The fixed schedule keeps the drafts from depending on this machine's speed.
    fixed = '--config=own={"spec_type": "learned", "schedule": "fixed", "draft_max": 1}'
    options = ["--workload=prose", "--limit=2", "--max-tokens=32", "--learn=300", "--json=-"]
    live = bench(tmp_path, recipe, fixed, *options)
    assert live.returncode == 0, live.stderr
    report = json.loads(live.stdout)
    accepted = Counter()
    for request in report["requests"]:
        accepted[request["label"]] += request["speculation"]["accepted_tokens"]
    assert accepted["own"] == 0 < accepted["own+learning"]
    assert report["advice"][0]["text"].startswith("own+learning decoded")
    assert "\nAdvice\n" in live.stderr
    assert not [path for path in tmp_path.glob("kv-cache/**/*") if path.is_file()]


def test_a_model_that_cannot_be_served_says_why(tmp_path, small_model):
    recipe = write_recipe(
        tmp_path, "bad", small_model, sampling={"processors": [{"name": "ghost"}]}
    )
    result = bench(tmp_path, recipe)
    assert result.returncode == 1
    assert "No logits processor is named 'ghost'" in result.stderr
