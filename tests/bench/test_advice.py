"""Advice follows the intervals, and its lines can be pasted into a recipe."""

import json
import random

import pytest

from foredraft.bench.advice import advise
from foredraft.bench.client import Server
from foredraft.bench.live import Sample, Settings, Turn
from foredraft.bench.reply import Reply, Speculation
from foredraft.bench.report import Report
from foredraft.bench.served import ModelStats, ServedModel
from foredraft.bench.targets import Target
from foredraft.bench.workloads import Prompt
from foredraft.contracts.recipe import Recipe

CONFIGS = {"short": {"draft_max": 2}, "auto+learning": {"spec_type": "auto"}}
HEAD = Speculation(by_drafter={"draft-mtp": {"accepted_tokens": 40, "overhead_ms": 100}})


def advised(speeds, *, prompts=12, noise=0.03, seed=0, recipe="auto", load=1, **info):
    """`speeds` has each target's, or a pair of them for edits and prose."""
    pick, turns = random.Random(seed), []
    for number in range(prompts):
        prompt = Prompt(("edits", "prose")[number % 2], str(number), ())
        for label, speed in speeds.items():
            speed = speed[number % 2] if isinstance(speed, tuple) else speed
            seconds = pick.lognormvariate(0, noise) / speed
            text = label if number == 0 else ""
            reply = Reply(text, 10, 0, 100, (0.0,), seconds, HEAD)
            turns.append(Turn(label, prompt.workload, seconds, (Sample(prompt, 0, reply),)))
    targets = [
        Target(n, Server("unused"), {"speculative_config": CONFIGS.get(n, {"spec_type": n})})
        for n in speeds
    ]
    stats = ModelStats(
        model_name="m",
        speculative_config={"spec_type": recipe},
        info={"device": "CPU", "drafters": ["suffix", "learned"], "batch_invariant": True} | info,
        load={"cost_curve": [[1, 0.010], [2, 0.012]]},
    )
    return advise(turns, [ServedModel(stats, targets)], Settings(concurrency=load))


def said(advice):
    return " ".join(f"{each.text} {each.command}" for each in advice)


def settings(advice):
    return [each.recipe for each in advice if each.recipe]


def test_a_clear_gain_keeps_the_recipe_and_names_the_workloads():
    advice = advised({"none": 1, "auto": (2, 1)}, noise=0)
    assert "Faster on edits. No clear change on prose." in said(advice)
    assert "Keep the recipe's settings" in said(advice)
    assert "10.0 ms here, and 20% more" in said(advice)
    assert settings(advice) == []


@pytest.mark.parametrize(
    ("speeds", "recipe", "config"),
    [
        ({"none": 1, "auto": 0.8}, "auto", {"spec_type": "none"}),
        ({"none": 1, "auto": 1.5}, "none", {"spec_type": "auto"}),
        ({"none": 1, "auto": 1.5}, "suffix", {"spec_type": "auto"}),
        ({"none": 1, "auto": 1.2, "suffix": 1.3, "short": 1.5}, "auto", {"draft_max": 2}),
        ({"none": 1, "auto": 1.5, "auto+learning": 1.2}, "auto", {"spec_type": ["suffix"]}),
    ],
)
def test_a_clearly_faster_setting_comes_with_its_recipe_lines(speeds, recipe, config):
    advice = advised(speeds, recipe=recipe)
    assert settings(advice) == [{"speculative_config": config}]
    text = Report("", False, "none", {}, [], advice=advice).advice_as_text()
    (line,) = [line for line in text.splitlines() if line.lstrip().startswith('"')]
    Recipe(model_name="m", checkpoints={"main": "m.gguf"}, **json.loads(f"{{{line}}}"))


def test_noise_alone_seldom_changes_a_setting():
    runs = [advised({"none": 1, "auto": 1}, noise=0.15, seed=seed) for seed in range(200)]
    assert sum(bool(settings(advice)) for advice in runs) <= 10
    assert sum("cannot tell from no change" in said(advice) for advice in runs) >= 180


def test_one_prompt_or_a_load_proves_nothing():
    one, loaded = (
        advised({"none": 1, "auto": 0.5}, **run) for run in ({"prompts": 1}, {"load": 4})
    )
    assert "on one prompt" in said(one)
    assert "go by total tok/s" in said(loaded)
    assert settings(one) == settings(loaded) == []


def test_a_head_gets_its_share_and_the_run_that_would_judge_it():
    drafters = ["suffix", "learned", "draft-mtp"]
    words = said(advised({"none": 0.5, "auto": 1}, noise=0, drafters=drafters))
    assert "draft-mtp supplied 40% of the tokens, for 10% of the time" in words
    assert "--config auto --config suffix+learned" in words
    assert "--config" not in said(advised({"auto": 1, "suffix": 1}, drafters=drafters))


def test_the_learned_drafter_is_compared_with_the_same_settings_without_it():
    assert "--learn" in said(advised({"none": 1, "auto": 2}))
    words = said(advised({"none": 1, "auto": 2, "auto+learning": 2.5}, noise=0))
    assert "auto+learning decoded 1.25 (1.25-1.25) times as fast as auto." in words
    assert "train-heads" in words


def test_differing_texts_and_the_servers_own_notes_are_passed_on():
    advice = advised({"none": 1, "auto": 2}, batch_invariant=False, degraded=["No \x1b[2Jhead."])
    assert "1 of 12 answers differed" in said(advice)
    assert settings(advice) == [{"recipe_options": {"batch_invariant": True}}]
    assert "No  [2Jhead." in Report("", False, "none", {}, [], advice=advice).advice_as_text()
