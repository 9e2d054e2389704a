"""How many first draft tokens of Medusa heads are accepted on the benchmark's prompts, loops aside.

    python benchmarks/medusa.py MODEL.gguf HEADS.gguf

Decoding is greedy, and each step verifies the heads' one best token. A small model often falls
into a loop, so an answer counts only up to the first run of 12 tokens that it has written before.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from foredraft.bench.workloads import BUNDLED, load_prompts
from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompter
from foredraft.contracts.events import FROM_MODEL, Delta, Failed
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.engine.engine import Engine
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.engine import load_engine
from foredraft.training.answers import LoopWatch

ONE_TOKEN = {"spec_type": "draft-medusa", "schedule": "fixed", "draft_max": 1}


def verdicts(engine: Engine) -> dict[str, list[bool]]:
    """By request: whether each step's draft was accepted."""
    texts: dict[str, LoopWatch] = defaultdict(LoopWatch)
    steps: dict[str, list[tuple[int, bool]]] = defaultdict(list)
    while engine.busy:
        for event in engine.step():
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Delta) and event.tokens:
                text = texts[event.request_id]
                accepted = event.tokens[0].source != FROM_MODEL
                steps[event.request_id].append((len(text.tokens), accepted))
                for token in event.tokens:
                    text.add(token.id)
                if text.looping:
                    engine.cancel(event.request_id)
    # Nothing is drafted for an answer's first token.
    return {
        name: [accepted for position, accepted in steps[name] if 0 < position < len(text.tokens)]
        for name, text in texts.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("heads", type=Path)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    recipe = Recipe.model_validate(
        {
            "model_name": "model",
            "checkpoints": {"main": str(arguments.model)},
            "recipe_options": {"threads": arguments.threads, "flash_attn": True},
            "speculative_config": ONE_TOKEN,
        }
    )
    engine = load_engine(ModelSpec(recipe, arguments.model, arguments.heads))
    vocabulary = LlamaVocabulary.open(arguments.model)
    prompter = Prompter(vocabulary, vocabulary.chat_template)
    for prompt in load_prompts():
        chat = Conversation(tuple(Message(**message) for message in prompt.messages))
        name, tokens = f"{prompt.workload}/{prompt.name}", prompter.prompt(chat).tokens
        engine.submit(
            GenerationRequest(name, tokens, SamplingConfig(temperature=0), max_tokens=256)
        )
    by_request = verdicts(engine)
    print("| workload | drafts | accepted |\n|---|---|---|")
    for workload in (*BUNDLED, ""):
        held = [v for name, steps in by_request.items() if name.startswith(workload) for v in steps]
        print(f"| {workload or 'all'} | {len(held)} | {sum(held) / len(held):.1%} |")


if __name__ == "__main__":
    main()
