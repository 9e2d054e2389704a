"""Fits the weights with which the learned drafter weighs its candidates.

    python benchmarks/fit_reranker.py collect MODEL.gguf FORECASTS.npz
    python benchmarks/fit_reranker.py fit FORECASTS.npz...

`collect` has a model answer prompts, and keeps each forecast with the token that came. The prompts
are those of `train-heads`, passages of Python's manual and library, and the model's own answers, so
no benchmark's are among them. The first answers are each under a new API key. The rest are under
two keys whose heads grow, and each retells only the other's text. `fit` rewrites the weights in the
source tree.
"""

import argparse
import ast
import difflib
import inspect
import json
import shutil
import tarfile
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from types import SimpleNamespace

import numpy as np
from step_by_step import load

from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompter
from foredraft.contracts.events import Delta
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.speculation.drafters.learned import drafter as learned
from foredraft.speculation.drafters.learned import reranker
from foredraft.speculation.drafters.learned.candidates import FEATURES, CandidateGenerator
from foredraft.speculation.drafters.learned.drafter import LearnedDrafter
from foredraft.speculation.drafters.learned.optimizer import Parameter
from foredraft.speculation.gate import DraftGate
from foredraft.speculation.parameters import POLICY
from foredraft.training.prompts import load_conversations

TEMPERATURES = (0, 0.8, 0.5, 0, 1.0, 0.7)
RETELLINGS = (
    "Summarize this:\n\n{}",
    "{}\n\nExplain the main point in your own words.",
    "{}\n\nWhat does this tell us, and why does it matter?",
    "Write a short report from these notes:\n\n{}",
)
EDITS = (
    "Add type hints, and give the variables better names:\n\n{}",
    "{}\n\nWrite unit tests for this.",
    "{}\n\nHow does this work?",
)
NEW_KEYS, ANSWER_TOKENS = 6, 160
HIDDEN, BATCH, RATE, DECAY = 48, 128, 0.01, 0.1
# One in this many runs of this many forecasts is held out.
HELD_OUT, RUN = 10, 200


class Forecasts:
    """Keeps the features of every round of candidates, whatever that costs, and what came."""

    def __init__(self):
        self.features, self.outcomes, rounds = [], [], {}
        generator, drafter = CandidateGenerator, LearnedDrafter
        features_of, observe = generator.features, drafter.observe

        def kept(own, context, ahead, others):
            rounds[tuple(ahead)] = found = features_of(own, context, ahead, others)
            return found

        def judged(own, sequence, rows):
            for depth, token in enumerate(rows.committed):
                if found := rounds.get(tuple(rows.committed[:depth])):
                    self.features.append(found[1].T.astype(np.float16))
                    self.outcomes.append(found[0].index(token) if token in found[0] else -1)
            rounds.clear()
            observe(own, sequence, rows)

        generator.features, drafter.observe = kept, judged
        DraftGate._seconds = lambda _: 0.0
        vars(POLICY).update(planning_seconds=0.0)
        learned.time = SimpleNamespace(perf_counter=float)

    def save(self, path):
        features, sizes = np.concatenate(self.features), list(map(len, self.features))
        np.savez(path, names=FEATURES, features=features, sizes=sizes, outcomes=self.outcomes)


def tasks(random, answers):
    """New text, retellings and edits in turn. `answers` are those of the other key so far."""
    manual = [" ".join(text.split())[:2000] for text in topics.values() if len(text) > 1500]
    functions = [
        source
        for module in (difflib, shutil, tarfile, textwrap, json.decoder, argparse, ast)
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if 400 < len(source := inspect.getsource(function)) < 1500
    ]
    conversations = load_conversations()
    random.shuffle(conversations)
    for number, conversation in enumerate(conversations):
        yield conversation
        if number % 2 and len(answers) > 3:
            text = random.choice(RETELLINGS).format("\n\n".join(answers[-3:]))
        elif number % 4:
            text = random.choice(RETELLINGS).format(random.choice(manual))
        else:
            text = random.choice(EDITS).format(f"```python\n{random.choice(functions)}```")
        yield Conversation((Message("user", text),))


def answer(engine, request):
    engine.submit(request)
    text = ""
    while engine.busy:
        text += "".join(event.text for event in engine.step() if isinstance(event, Delta))
    return text


def collect(arguments):
    forecasts, vocabulary = Forecasts(), LlamaVocabulary.open(arguments.model)
    prompter, random = Prompter(vocabulary, vocabulary.chat_template, {}), Random(arguments.seed)
    answers = ([], [])
    coming = (tasks(random, answers[1]), tasks(random, answers[0]))
    with tempfile.TemporaryDirectory() as folder:
        options = {"ctx_size": 4096, "cache_disk_mb": 0, "cache_ram_mb": 0}
        engine = load(arguments, "auto", None, Path(folder), arguments.head_start, **options)
        for number in range(arguments.answers):
            side = number % 2
            key = f"new {number}" if number < NEW_KEYS else str(side)
            prompt = tuple(prompter.prompt(next(coming[side])).tokens)
            sampling = SamplingConfig(temperature=random.choice(TEMPERATURES), seed=number)
            request = GenerationRequest(key, prompt, sampling, None, ANSWER_TOKENS, cache_salt=key)
            text = answer(engine, request)
            if number % 4 < 2 and "```" not in text:
                answers[side].append(text)
            while number > 3 * NEW_KEYS and engine.work_while_idle():
                pass
    forecasts.save(arguments.forecasts)


class Dataset:
    def __init__(self, paths):
        files = list(map(np.load, paths))
        if any(tuple(file["names"]) != FEATURES for file in files):
            raise SystemExit("These forecasts have other features. Collect them again.")
        self.features, self.sizes, self.outcomes = (
            np.concatenate([file[name] for file in files])
            for name in ("features", "sizes", "outcomes")
        )
        self.starts = np.cumsum(self.sizes) - self.sizes
        sample = self.features[::17].astype(np.float32)
        self.mean, self.spread = sample.mean(axis=0), sample.std(axis=0) + 0.05
        self.constant = FEATURES.index("constant")
        self.mean[self.constant], self.spread[self.constant] = 0, 1

    def batch(self, numbers):
        """The candidates' scaled features, the forecast that each is of, and which were right."""
        sizes = self.sizes[numbers]
        owners = np.repeat(np.arange(len(numbers)), sizes)
        places = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
        features = (self.features[self.starts[numbers][owners] + places] - self.mean) / self.spread
        return features, owners, places == self.outcomes[numbers][owners]

    def unscaled(self, weights):
        """For the features as they are."""
        weights = weights / self.spread[:, None]
        weights[self.constant] -= self.mean @ weights
        return weights


def forward(first, output, features, owners):
    """`first` has the features' own weights, and then a column for each hidden unit."""
    sums = features @ first
    hidden = np.maximum(sums[:, 1:], 0)
    odds = np.exp(np.minimum(sums[:, 0] + hidden @ output, 30))
    return hidden, (odds / (1 + np.bincount(owners, odds))[owners]).astype(np.float32)


def train(dataset, numbers, epochs):
    random, steps = np.random.default_rng(0), epochs * len(numbers) // BATCH
    noise = random.standard_normal((len(FEATURES), 1 + HIDDEN), np.float32) / len(FEATURES) ** 0.5
    noise[:, 0], noise[dataset.constant, 0] = 0, -4
    first, output = Parameter(noise, DECAY), Parameter(np.zeros(HIDDEN, np.float32), DECAY)
    for step in range(steps):
        features, owners, right = dataset.batch(random.choice(numbers, BATCH))
        hidden, probabilities = forward(first.value, output.value, features, owners)
        error, rate = (probabilities - right)[:, None], RATE * (1 - step / steps)
        first.descend(features.T @ np.hstack([error, error * output.value * (hidden > 0)]), rate)
        output.descend(error[:, 0] @ hidden, rate)
    return first.value, output.value


def report(dataset, numbers, weights):
    features, owners, right = dataset.batch(numbers)
    probabilities = forward(*weights, features, owners)[1]
    own = np.bincount(owners, probabilities * right)
    ranks = np.where(own > 0, np.bincount(owners, probabilities > own[owners]), np.inf)
    print(f"Of {len(numbers):,} held-out forecasts,", end=" ")
    print(f"{(ranks < 1).mean():.1%} had the token first, and {(ranks < 3).mean():.1%} in three.")


def fit(arguments):
    dataset = Dataset(arguments.forecasts)
    numbers = np.arange(len(dataset.sizes))
    is_held_out = numbers // RUN % HELD_OUT == 0
    first, output = train(dataset, numbers[~is_held_out], arguments.epochs)
    report(dataset, numbers[is_held_out], (first, output))
    rows = zip(FEATURES, dataset.unscaled(first), strict=True)
    features = ",\n".join(f'    "{name}": {rounded(row)}' for name, row in rows)
    text = f'{{\n  "features": {{\n{features}\n  }},\n  "hidden units": {rounded(output)}\n}}\n'
    Path(reranker.__file__).with_name(reranker.WEIGHTS_FILE).write_text(text, "utf-8")


def rounded(weights):
    return json.dumps(weights.astype(float).round(3).tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    collecting = commands.add_parser("collect")
    collecting.set_defaults(run=collect, kernels="auto")
    collecting.add_argument("model", type=Path)
    collecting.add_argument("forecasts", type=Path)
    collecting.add_argument("--answers", type=int, default=80)
    collecting.add_argument("--seed", type=int, default=0, help="picks the prompts")
    collecting.add_argument("--head-start", type=Path)
    fitting = commands.add_parser("fit")
    fitting.set_defaults(run=fit)
    fitting.add_argument("forecasts", type=Path, nargs="+")
    fitting.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
