"""Foredraft against llama-server and ik_llama.cpp, on experts, hybrids and long contexts.

    python benchmarks/race.py RESULTS.jsonl --llama-server PATH --ik PATH --model NAME=FILE...

A row's servers all run at once, and take turns request by request, since a shared machine's speed
drifts by the minute. In the rows that speculate, each round has prompts that no server has seen.
Each result is appended to RESULTS, and what is there is not measured again, so the command can be
stopped and run again. A ratio is Foredraft's speed over the best of the peers' settings, as a
geometric mean over the rounds that both ran. Answers are greedy, unless the row's name has a
temperature. The starter's rows take their prompts from the two files of `--prompts`.

What speculation gains depends on the text. So a peer that counts other prompt tokens than Foredraft
is left out of that round, and the report says in how many rounds the answers were the same.
"""

import argparse
import contextlib
import itertools
import json
import signal
import sysconfig
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from peer import SETTINGS, peer_server
from standings import OURS, report
from unseen import unseen_prompts

from foredraft.bench.child_server import child_server
from foredraft.bench.client import Server
from foredraft.bench.errors import BenchError
from foredraft.bench.live import Settings, request_body
from foredraft.bench.reply import read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import WARM_UP, Prompt, load_prompts, select

CONTEXT, MOST_ROUNDS = 8192, 6
RESULTS_VERSION = 4
# Longer than the server waits before it trains. Idle servers stay under this share of a core.
QUIET_SECONDS, QUIET_PERCENT = 1.5, 5
MOST_QUIET_CHECKS = 80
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
    # The peers may use it. Foredraft does only as the starter recipe.
    draft: str | None = None
    is_starter: bool = False
    temperature: float = 0

    def workloads(self):
        return ("prose", "new-code", "grounded") if self.is_starter else ("edits", "tool-calls")

    def peers(self):
        if self.characters:
            return PLAIN
        return {"ik": PLAIN["ik"], **SPECULATING, **(DRAFTING if self.draft else {})}


ROWS = {
    "shaped-1200": Row("shaped", 4_400),
    "shaped-7000": Row("shaped", 24_400),
    "mxfp4-1200": Row("shaped-mxfp4", 4_400),
    "granite-7600": Row("granite", 26_600),
    "granite-short": Row("granite"),
    "smollm2-short": Row("smollm2", draft="smollm2-draft"),
    "smollm2-starter": Row("smollm2", draft="smollm2-draft", is_starter=True),
    "smollm2-starter-0.8": Row("smollm2", draft="smollm2-draft", is_starter=True, temperature=0.8),
}


@contextlib.contextmanager
def serving(name, row, options):
    model = options.models[row.model]
    if name == OURS:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"ctx_size": CONTEXT, "threads": options.threads}
            recipe = {"checkpoint": str(model), "recipe_options": settings}
            if row.is_starter:
                recipe["speculative_config"] = {"draft_model": str(options.models[row.draft])}
            Path(folder, "raced.json").write_text(json.dumps(recipe))
            with child_server(str(Path(folder, "raced.json"))) as server:
                yield server
        return
    # Without --jinja, ik_llama.cpp writes the prompt with a template of its own.
    flags = ["--jinja", "-c", CONTEXT, "-t", options.threads, *row.peers()[name].split()]
    # It would also leave a log in the current folder.
    flags += ["--log-disable"]
    flags += ["-md", options.models[row.draft]] if name in DRAFTING else []
    with peer_server(program_of(name, options), model, flags) as (url, _):
        yield Server.at(url)


def program_of(name, options):
    return options.ik if name.startswith("ik") else options.llama_server


def ask(name, server, row, prompt, tokens):
    fields = {"model": server.first_model()}
    if row.characters:
        fields["ignore_eos"] = True
        fields["speculative_config"] = {"spec_type": "none"} if name == OURS else None
    if row.is_starter and name == OURS:
        # As it is used. No prompt comes twice, and the peers keep their own history too.
        fields |= {"use_history": None, "cache_prompt": None}
    settings = Settings(tokens, temperature=row.temperature)
    body = request_body(Target(name, server, fields), prompt, settings, 0)
    return read_reply(server.stream_chat(body))


def prompts_of(row, turn, files=()):
    if row.is_starter:
        # A temperature gets other prompts.
        first = MOST_ROUNDS if row.temperature else 0
        return [
            replace(list(unseen_prompts(files, name))[first + turn], workload=name)
            for name in row.workloads()
        ]
    if not row.characters:
        return [select(load_prompts(), [name], None)[turn] for name in row.workloads()]
    code = Path(sysconfig.get_path("stdlib"), "statistics.py").read_text("utf-8")
    message = {"role": "user", "content": f"{code[: row.characters]}\n\nExplain this."}
    return [Prompt("long", "long", (message,))]


def warm_up_of(row):
    """Random weights may answer with broken UTF-8, which ik_llama.cpp aborts on."""
    return prompts_of(replace(row, characters=800), 0)[0] if row.characters else WARM_UP


def wait_for_quiet():
    """Foredraft trains while it is idle, which would take a core from the next server's turn."""
    servers = psutil.Process().children(recursive=True)
    for _ in range(MOST_QUIET_CHECKS):
        for server in servers:
            server.cpu_percent()
        time.sleep(QUIET_SECONDS)
        if sum(server.cpu_percent() for server in servers) < QUIET_PERCENT:
            return
    busiest = max(servers, key=lambda server: server.cpu_percent(QUIET_SECONDS))
    raise SystemExit(f"{busiest.name()} stays busy while idle, so no turn would be fair")


def measure(name, server, row, prompt, options):
    """Tokens a second by measure, and the answer, to show that the server makes sense."""
    reply = ask(name, server, row, prompt, options.max_tokens)
    if row.is_starter and name == OURS:
        wait_for_quiet()
    speeds = {prompt.workload: reply.decode_speed}
    if row.characters:
        prefill = (reply.prompt_tokens - reply.cached_tokens) / reply.first_token_seconds
        speeds = {"prefill": prefill, "plain decode": reply.decode_speed}
    return {"speeds": speeds, "prompt_tokens": reply.prompt_tokens, "text": reply.text}


def race(label, options, done):
    """Yields the row's results that are not `done`. A server that fails leaves the row."""
    row, servers, failed = ROWS[label], {}, set()
    peers = [name for name in row.peers() if program_of(name, options)]
    names = [OURS, *(name for name in peers if name in (options.peers or peers))]
    with contextlib.ExitStack() as stack:
        for turn in range(options.rounds):
            prompts = prompts_of(row, turn, options.prompts)
            for prompt, name in itertools.product(prompts, names[:: (-1) ** turn]):
                key = {"row": label, "round": turn, "server": name, "workload": prompt.workload}
                if name in failed or any(key.items() <= result.items() for result in done):
                    continue
                try:
                    if name not in servers:
                        servers[name] = stack.enter_context(serving(name, row, options))
                        ask(name, servers[name], row, warm_up_of(row), 8)
                    yield key | measure(name, servers[name], row, prompt, options)
                except BenchError as error:
                    failed.add(name)
                    yield key | {"speeds": {}, "error": str(error)}


def parse_options():
    models = sorted({name for row in ROWS.values() for name in (row.model, row.draft) if name})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-server")
    parser.add_argument("--model", nargs="+", default=[], help=f"NAME=FILE, of {models}")
    parser.add_argument("--prompts", type=Path, nargs=2, help="Spec-Bench's and HumanEval's")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="+", choices=PLAIN | SPECULATING | DRAFTING)
    parser.add_argument(
        "--rounds", type=int, choices=range(1, MOST_ROUNDS + 1), default=MOST_ROUNDS
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2, help="for every server")
    options = parser.parse_args()
    pairs = (given.partition("=") for given in options.model)
    options.models = {name: Path(file).resolve() for name, _, file in pairs}
    if unknown := options.models.keys() - set(models):
        parser.error(f"no row uses a model named {min(unknown)!r}: the names are {models}")
    starts = any(ROWS[label].is_starter for label in options.rows) and "smollm2" in options.models
    if starts and not options.prompts:
        parser.error("the starter's rows need --prompts")
    return options


def main():
    options = parse_options()
    # So that being stopped also stops the server in hand.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = [json.loads(line) for line in lines]
    if any(result["version"] != RESULTS_VERSION for result in results):
        raise SystemExit(f"{options.results} is from another version of this script")
    for label in (label for label in options.rows if ROWS[label].model in options.models):
        for result in race(label, options, results):
            results.append({"version": RESULTS_VERSION} | result)
            with options.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            print(json.dumps(result), flush=True)
    print(*report(results), sep="\n")


if __name__ == "__main__":
    main()
