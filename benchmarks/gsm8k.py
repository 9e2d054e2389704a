"""GSM8K with `batch_invariant`: are the answers the same with speculation on and off?

    python benchmarks/gsm8k.py MODEL.gguf GSM8K.jsonl [--count 50]

Four questions run at once, so the two runs also differ in what shares each batch.
"""

import argparse
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from foredraft.bench.child_server import child_server
from foredraft.bench.reply import read_reply

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def last_number(text):
    found = NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def ask(server, spec_type, problem):
    content = f"{problem['question']}\nWork it out step by step, and end with the answer."
    body = {"model": "default", "messages": [{"role": "user", "content": content}]}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 320}
    body |= {"temperature": 0, "cache_prompt": False, "use_history": False}
    return read_reply(server.stream_chat(body | {"speculative_config": {"spec_type": spec_type}}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--count", type=int, default=50)
    arguments = parser.parse_args()
    lines = arguments.problems.read_text().splitlines()[: arguments.count]
    problems = [json.loads(line) for line in lines]
    recipe = {"model_name": "invariant", "checkpoint": str(arguments.model.resolve())}
    replies, seconds = {"none": [], "auto": []}, {"none": 0.0, "auto": 0.0}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        path = Path(folder, "invariant.json")
        path.write_text(json.dumps(recipe | {"recipe_options": {"batch_invariant": True}}))
        with child_server(str(path)) as server:
            for first in range(0, len(problems), 13):
                for name, answers in replies.items():
                    started = time.perf_counter()
                    answers += pool.map(partial(ask, server, name), problems[first : first + 13])
                    seconds[name] += time.perf_counter() - started
    same = sum(off.text == on.text for off, on in zip(*replies.values(), strict=True))
    print(f"identical answers: {same} of {len(problems)}")
    for name, answers in replies.items():
        pairs = zip(answers, problems, strict=True)
        right = sum(last_number(a.text) == last_number(p["answer"]) for a, p in pairs)
        tokens = sum(answer.completion_tokens for answer in answers)
        drafted = sum(answer.speculation.draft_tokens for answer in answers)
        accepted = sum(answer.speculation.accepted_tokens for answer in answers)
        print(
            f"{name}: {right} right, {tokens} tokens in {seconds[name]:.0f} s, "
            f"{accepted} of {drafted} draft tokens accepted"
        )


if __name__ == "__main__":
    main()
