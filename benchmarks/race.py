"""Foredraft against llama-server and ik_llama.cpp, on experts, hybrids and long contexts.

    python benchmarks/race.py RESULTS.jsonl --llama-server PATH --ik PATH --model NAME=FILE...

Every measurement gets a fresh server, and the servers of a row take turns. Each result is appended
to RESULTS, and what is there is not measured again, so the command can be stopped and run again.
A ratio is Foredraft's speed over the best of the peers' settings. All answers are greedy.
"""

import argparse
import contextlib
import json
import signal
import statistics
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from peer import SETTINGS, peer_server

from foredraft.bench.child_server import child_server
from foredraft.bench.client import Server
from foredraft.bench.errors import BenchError
from foredraft.bench.live import Settings, request_body
from foredraft.bench.reply import read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import WARM_UP, Prompt, load_prompts, select

OURS, CONTEXT = "foredraft", 8192
PLAIN = {
    "ik": "-rtr",
    "llama-server": "-fa on",
    "llama-server nofa": "-fa off",
}
SPECULATING = {
    "ik suffix": "-rtr --spec-type suffix:n_max=15,n_min=1,suffix_min_match_len=3",
    "ik ngram": "-rtr --spec-type ngram-simple:n_max=7,ngram_size_n=4,ngram_size_m=7",
    "llama-server ngram-short-nofa": f"-fa off {SETTINGS['ngram-short']}",
}
DRAFTING = {
    "ik draft": "-rtr --spec-type draft:n_max=3,p_min=0.5",
    "llama-server draft-nofa": f"-fa off {SETTINGS['draft']}",
}


@dataclass(frozen=True)
class Row:
    """With `characters`, one prompt of that much source code, and no speculation."""

    model: str
    characters: int = 0
    draft: str | None = None

    def peers(self):
        if self.characters:
            return PLAIN
        return {"ik": PLAIN["ik"], **SPECULATING, **(DRAFTING if self.draft else {})}


ROWS = {
    "shaped-1200": Row("shaped", 4_400),
    "shaped-7000": Row("shaped", 24_500),
    "mxfp4-1200": Row("shaped-mxfp4", 4_400),
    "granite-7600": Row("granite", 26_600),
    "granite-short": Row("granite"),
    "smollm2-short": Row("smollm2", draft="smollm2-draft"),
}


@contextlib.contextmanager
def serving(name, row, options):
    model = options.models[row.model]
    if name == OURS:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"ctx_size": CONTEXT, "threads": options.threads}
            recipe = {"checkpoint": str(model), "recipe_options": settings}
            Path(folder, "raced.json").write_text(json.dumps(recipe))
            with child_server(str(Path(folder, "raced.json"))) as server:
                yield server
        return
    flags = ["-c", CONTEXT, "-t", options.threads, *row.peers()[name].split()]
    flags += ["-md", options.models[row.draft]] if name in DRAFTING else []
    with peer_server(program_of(name, options), model, flags) as (url, _):
        yield Server.at(url)


def program_of(name, options):
    return options.ik if name.startswith("ik") else options.llama_server


def measure(name, row, options):
    """Tokens a second by measure, and an answer's start, to show that the server makes sense."""
    with serving(name, row, options) as server:
        fields = {"model": server.first_model()}
        if row.characters:
            fields["ignore_eos"] = True
            fields["speculative_config"] = {"spec_type": "none"} if name == OURS else None

        def ask(prompt, tokens):
            body = request_body(Target(name, server, fields), prompt, Settings(tokens), 0)
            return read_reply(server.stream_chat(body))

        ask(WARM_UP, 8)
        if row.characters:
            code = Path(sysconfig.get_path("stdlib"), "statistics.py").read_text("utf-8")
            message = {"role": "user", "content": f"{code[: row.characters]}\n\nExplain this."}
            reply = ask(Prompt("long", "long", (message,)), options.max_tokens)
            prefill = (reply.prompt_tokens - reply.cached_tokens) / reply.first_token_seconds
            speeds = {"prefill": prefill, "plain decode": reply.decode_speed}
            return {"speeds": speeds, "prompt_tokens": reply.prompt_tokens, "text": reply.text[:60]}
        speeds = {}
        for workload in ("edits", "tool-calls"):
            prompts = select(load_prompts(), [workload], options.limit)
            replies = [ask(prompt, options.max_tokens) for prompt in prompts]
            speeds[workload] = statistics.geometric_mean(reply.decode_speed for reply in replies)
        return {"speeds": speeds, "text": replies[0].text[:60]}


def pending(options, done):
    for turn in range(options.rounds):
        for label in options.rows:
            row = ROWS[label]
            peers = [name for name in row.peers() if program_of(name, options)]
            names = [OURS, *(name for name in peers if name in (options.peers or peers))]
            for name in names[:: -1 if turn % 2 else 1]:
                if (label, turn, name) not in done and row.model in options.models:
                    yield label, turn, name


def report(results):
    print("| Row | Measure | Best peer | Peer, tok/s | Foredraft, tok/s | Ratio | Rounds |")
    print("|---" * 7 + "|")
    speeds = {}
    for result in results:
        for what, speed in result["speeds"].items():
            by_server = speeds.setdefault((result["row"], what), {})
            by_server.setdefault(result["server"], []).append(speed)
    for (label, what), by_server in speeds.items():
        medians = {name: statistics.median(values) for name, values in by_server.items()}
        if (ours := medians.pop(OURS, None)) and medians:
            best = max(medians, key=medians.get)
            figures = f"{medians[best]:.1f} | {ours:.1f} | {ours / medians[best]:.2f}"
            print(f"| {label} | {what} | `{best}` | {figures} | {len(by_server[best])} |")
    for result in results:
        if "error" in result:
            print(f"Left out: {result['server']} on {result['row']}: {result['error']}")


def parse_options():
    models = sorted({name for row in ROWS.values() for name in (row.model, row.draft) if name})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-server")
    parser.add_argument("--model", nargs="+", default=[], help=f"NAME=FILE, of {models}")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="+", choices=PLAIN | SPECULATING | DRAFTING)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=3, help="prompts of each short workload")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2, help="for every server")
    parser.add_argument("--seconds", type=float, help="start no measurement after this long")
    options = parser.parse_args()
    pairs = (given.partition("=") for given in options.model)
    options.models = {name: Path(file).resolve() for name, _, file in pairs}
    if unknown := options.models.keys() - set(models):
        parser.error(f"no row uses a model named {min(unknown)!r}: the names are {models}")
    return options


def main():
    options, began = parse_options(), time.monotonic()
    # So that being stopped also stops the server in hand.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = [json.loads(line) for line in lines]
    done = {(result["row"], result["round"], result["server"]) for result in results}
    for label, turn, name in pending(options, done):
        started = time.monotonic()
        if options.seconds and started - began > options.seconds:
            break
        result = {"version": 1, "row": label, "round": turn, "server": name, "speeds": {}}
        try:
            result |= measure(name, ROWS[label], options)
        except BenchError as error:
            result["error"] = str(error)
        result["seconds"] = round(time.monotonic() - started)
        results.append(result)
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(json.dumps(result), flush=True)
    report(results)


if __name__ == "__main__":
    main()
