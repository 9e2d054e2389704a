"""Speed on a GPU, with all layers there and with the experts on the CPU.

    python -m benchmarks.race.gpu MODEL RESULTS --threads N [--llama-server PATH]

MODEL is one that benchmarks.shaped_model wrote, so every server must recite the same text. `plain`
has speculation off. In `MTP` only the head can foresee the answer. In `edits` the prompt holds the
answer, but for one word in 40. A card may hold one copy only, so the servers run one after another.
Foredraft runs at its defaults, but for threads and placement.
Each ratio is over the best of llama-server's settings.
"""

import argparse
import itertools
import random
import signal
import sys
from pathlib import Path

from benchmarks.race import servers
from benchmarks.race.results import Results
from benchmarks.race.servers import OURS
from benchmarks.race.standings import report
from benchmarks.shaped_model import RECITED, UNRECITED
from foredraft.bench.live import Settings, request_body
from foredraft.bench.reply import read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import Prompt
from foredraft.contracts.errors import BenchError

CONTEXT, WORDS_PER_EDIT = 8192, 40
TARGETS = {"plain": 0.97, "MTP": 1.2, "edits": 1.5}
# It pins the experts that it uploads.
_SPLIT = "--cpu-moe -lm none -b 4096 -ub 4096"
# Foredraft's options, and llama-server's flags. A large card could cache all the experts, so the
# cache is off, or holds about a quarter of them.
PLACEMENTS = {
    "all layers": ({}, ""),
    "experts on the CPU": ({"cpu_moe_layers": "all", "expert_cache_mb": 0}, _SPLIT),
    "experts cached": (
        {"cpu_moe_layers": "all", "expert_cache_mb": 1024},
        f"{_SPLIT} --moe-cache-mib 1024",
    ),
}
_MTP = "--spec-type draft-mtp --spec-draft-n-max"
# llama-server's flags, and the measures at which they may be its best.
SETTINGS = {
    "": ("prefill", "plain", "MTP"),
    f"{_MTP} 2": ("MTP",),
    f"{_MTP} 4": ("MTP", "edits"),
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15": (
        "edits",
    ),
    "--spec-type ngram-mod,draft-mtp --spec-draft-n-max 3": ("edits",),
}
MEASURES = ("prefill", "plain", "MTP", "edits")


def question(measure, turn, options):
    """A prompt's words and the right answer's. No two questions share any of the recital."""
    number = turn * len(MEASURES) + MEASURES.index(measure)
    first, *answer = RECITED[number * (options.max_tokens + 1) :][: options.max_tokens + 1]
    pick = random.Random(number)
    if measure == "prefill":
        return [*pick.choices(UNRECITED, k=options.prompt_tokens - 1), first], answer[:2]
    draft = [
        word if index % WORDS_PER_EDIT else pick.choice(UNRECITED)
        for index, word in enumerate(answer, 1)
    ]
    return [first, *draft, first] if measure == "edits" else [first], answer


def ask(name, server, measure, turn, options):
    words, answer = (["", *each] for each in question(measure, turn, options))
    fields = {"model": server.first_model()}
    if name == OURS and measure == "plain":
        fields["speculative_config"] = {"spec_type": "none"}
    prompt = Prompt(measure, measure, ({"role": "user", "content": " ".join(words)},))
    settings = Settings(len(answer) - 1, temperature=0)
    body = request_body(Target(name, server, fields), prompt, settings, 0)
    reply = read_reply(server.stream_chat(body))
    if reply.text.split() != answer[1:]:
        raise BenchError(f"its answer in {measure} is wrong: {reply.text[:80]!r}")
    speed = reply.decode_speed
    if measure == "prefill":
        speed = (reply.prompt_tokens - reply.cached_tokens) / reply.first_token_seconds
    result = {"speeds": {measure: speed}, "prompt_tokens": reply.prompt_tokens, "text": reply.text}
    return result | {"speculation": reply.speculation and reply.speculation.model_dump()}


def entrants(row, options):
    """Each one's name, its measures, and what starts it."""
    own, placed = PLACEMENTS[row]
    yield OURS, MEASURES, servers.foredraft(options.model, options, ctx_size=CONTEXT, **own)
    for flags in SETTINGS if options.llama_server else ():
        given = f"-c {CONTEXT} -ngl 99 {placed} {flags}".split()
        name = f"llama-server {flags}".strip()
        yield name, SETTINGS[flags], servers.peer("llama-server", options.model, options, *given)


def race(row, options):
    """Round 0 warms a server up, and is not reported."""
    for name, measures, starting in entrants(row, options):
        key = {"row": row, "server": name, "round": 0, "workload": ""}
        try:
            with starting as server:
                for turn, measure in itertools.product(range(options.rounds + 1), measures):
                    result = ask(name, server, measure, turn, options)
                    if turn:
                        yield key | {"round": turn, "workload": measure} | result
        except BenchError as error:
            yield key | {"speeds": {}, "error": str(error)}


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("results", type=Path, help="a new file, which gets each measurement")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--threads", type=int, required=True, help="for every server")
    parser.add_argument("--rows", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS)[:2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--prompt-tokens", type=int, default=4096, help="of the prefill")
    return parser.parse_args()


def run(options):
    if (options.rounds + 1) * len(MEASURES) * (options.max_tokens + 1) > len(RECITED):
        raise BenchError("The model's recital is too short for that many rounds and tokens.")
    if options.results.exists():
        raise BenchError(f"{options.results} exists already.")
    results = Results(options.results)
    for row in options.rows:
        for result in race(row, options):
            results.add(result)
        ours = [each for each in results.all if (each["row"], each["server"]) == (row, OURS)]
        for measure in MEASURES:
            speeds = [
                f"{each['speeds'][measure]:.1f}" for each in ours if measure in each["speeds"]
            ]
            print(f"- Foredraft, {row}, {measure}: {', '.join(speeds)} tok/s", flush=True)
    aims = ", ".join(f"{ratio} for {measure}" for measure, ratio in TARGETS.items())
    print("", *report(results.all), f"\nThe aims are {aims}.", sep="\n")
    if any("error" in each for each in results.all if each["server"] == OURS):
        raise BenchError("Foredraft failed in the race.")


# It stands apart from the other races, which import packages that the GPU kit has no room for.
if __name__ == "__main__":
    # So that being stopped also stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(read_options())
    except BenchError as error:
        sys.exit(f"error: {error}")
