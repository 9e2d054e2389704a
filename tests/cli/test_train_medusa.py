import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from foredraft.bench.workloads import load_prompts
from foredraft.contracts.cache_folder import head_start_file
from foredraft.loading.engine import load_engine
from foredraft.training import teacher
from foredraft.training.answers import LoopWatch
from foredraft.training.prompts import load_conversations
from tests.speculation.test_learned import head_start_of, learners_of
from tests.support.scripted_model import generate
from tests.support.tiny_engines import exact, fixed, load_tiny, tiny_request, without_speculation
from tests.support.tiny_models import tiny_prompt, write_tiny_model


@pytest.fixture
def model(tmp_path):
    path = write_tiny_model(tmp_path, "llama")
    recipe = {"checkpoint": str(path), "recipe_options": {"threads": 1, "flash_attn": True}}
    (tmp_path / "tiny.json").write_text(json.dumps(recipe))
    return path


@pytest.mark.slow
def test_medusa_heads_from_the_command_draft_for_their_model(run, model):
    status, output, _ = run("train-heads", "tiny.json", "--tokens", 4000, "--epochs", 16)
    assert status == 0
    assert float(re.search(r"([\d.]+)%", output)[1]) > 50
    heads = Path(output.splitlines()[-1])
    Path("printed.json").write_text(output[output.index("{") : output.rindex("}") + 1])
    attached = json.loads(run("check", "printed.json")[1])
    assert attached["speculative_config"]["draft_model"] == str(heads)
    assert list(heads.parent.iterdir()) == [heads]
    assert not list(Path("home").rglob("*.kv"))

    engine = load_tiny(model, heads)
    request = tiny_request(tiny_prompt(20), fixed("draft-medusa", 8), max_tokens=200)
    outcome = generate(engine, request)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
    first, second, third = outcome.drafted.accepted_per_position
    assert first > 0.5 * outcome.drafted.drafts
    assert second > 0.4 * first
    assert third > 0

    home = Path("home").absolute()
    head_start_file(home, model).rename(home / "start.npz")
    request = tiny_request(tiny_prompt(20), fixed("learned", 1), max_tokens=200)
    engine = load_tiny(model, home=home)
    # It is read in the background, which so small a model could outrun.
    head_start_of(learners_of(engine))
    assert generate(engine, request).drafted.acceptance_rate > 0.5


@pytest.mark.parametrize(
    ("arguments", "lines", "cause"),
    [
        (["-o", "tiny-llama-0.gguf"], [], "exists. Add --force"),
        (["-o", "tiny-llama-0.gguf", "--force"], [], "is the model itself"),
        (["-o", "tiny.json", "--force"], [], "must name a .gguf file"),
        (["-o", "tiny.json/heads.gguf"], [], "Cannot write in"),
        (["--prompts", "p.jsonl"], [{"messages": [{"role": "user"}]}], "p.jsonl:1: each message"),
        (["--prompts", "p.jsonl"], ["Hello", "Hello"], "fewer than two prompts"),
        (["--prompts", "p.jsonl"], ["Hello", "x" * 9000], "the context holds"),
    ],
)
def test_medusa_training_names_a_fault_and_loses_nothing(run, model, arguments, lines, cause):
    Path("p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    before = model.read_bytes()
    status, _, errors = run("train-heads", "tiny.json", "--tokens", 500, *arguments)
    assert status != 0
    assert cause in errors
    assert model.read_bytes() == before
    assert not list(Path().rglob("*.partial"))


def test_training_says_what_its_load_fell_back_on(run, model, monkeypatch):
    def load_degraded(spec):
        engine = load_engine(spec)
        engine.info = replace(engine.info, degraded=("The machine was busy at load.",))
        return engine

    monkeypatch.setattr(teacher, "load_engine", load_degraded)
    status, _, errors = run("train-heads", "tiny.json", "--tokens", 1500, "--epochs", 1)
    assert status == 0
    assert "warning: The machine was busy at load." in errors.splitlines()


def test_medusa_training_prompts_share_no_phrase_with_the_benchmark():
    def phrases(texts):
        split = [re.findall(r"\w+", text.lower()) for text in texts]
        return {tuple(words[n : n + 7]) for words in split for n in range(len(words) - 6)}

    ours = phrases(m.content for chat in load_conversations() for m in chat.messages)
    theirs = phrases(m["content"] for prompt in load_prompts() for m in prompt.messages)
    assert len(ours) > 1000
    assert not ours & theirs


def test_medusa_training_cuts_an_answer_where_it_starts_to_loop():
    watch = LoopWatch()
    for token in [100, 101, *list(range(15)) * 4]:
        watch.add(token)
    assert watch.looping
    assert watch.tokens == [100, 101, *range(15)]
