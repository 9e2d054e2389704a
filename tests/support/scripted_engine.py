"""Puts a scripted model behind the real server, with the real engine and a real vocabulary.

The script is the JSON file that SCRIPTED_REPLIES names, read again for every prompt: a list of
{"when": text, "say": text}. The rule whose `when` occurs latest in the prompt is recited, with
control tokens spelled out. Without a rule, the reply is the prompt's last <<text>>, or "ok".
"""

import json
import os
import re
from pathlib import Path

import numpy as np

from foredraft.llama.vocabulary import LlamaVocabulary
from tests.support.scripted_model import ScriptedRunner, scripted_engine


def _reply(prompt):
    script = os.environ.get("SCRIPTED_REPLIES")
    rules = json.loads(Path(script).read_text()) if script else []
    if found := [rule for rule in rules if rule["when"] in prompt]:
        return max(found, key=lambda rule: prompt.rindex(rule["when"]))["say"]
    return [" ok", *re.findall(r"<<(.*?)>>", prompt, re.DOTALL)][-1].removeprefix(" ")


def load_scripted_engine(spec):
    vocabulary = LlamaVocabulary.open(spec.main_path)
    # (prompt, answer), latest first.
    answers = []

    def logits(context):
        known = [(p, a) for p, a in answers if context[: len(p)] == p]
        # A row inside a prompt, for its logprobs, matches none.
        prompt, answer = max(known, key=lambda entry: len(entry[0]), default=((), ()))
        row, at = np.full(vocabulary.size, -30.0, np.float32), len(context) - len(prompt)
        row[answer[at] if at < len(answer) else vocabulary.eos] = 0
        return row

    options = spec.recipe.recipe_options
    cells = options.ctx_size or vocabulary.trained_context
    runner = ScriptedRunner(logits, cells=cells, slots=2 * options.parallel + 4, batch_rows=2048)
    runner.passes = _Forgetful()
    config = spec.recipe.speculative_config
    engine = scripted_engine(runner, vocabulary, config=config, parallel=options.parallel)
    submit = engine.submit

    def submit_with_answer(request):
        submit(request)
        text = b"".join(vocabulary.pieces[token] for token in request.prompt).decode(
            errors="replace"
        )
        answers.insert(0, (list(request.prompt), vocabulary.encode(_reply(text), special=True)))
        if request.guidance:
            answers.insert(1, (list(request.guidance.negative_prompt), []))
        del answers[1024:]

    engine.submit = submit_with_answer
    return engine


class _Forgetful(list):
    def append(self, _):
        pass
