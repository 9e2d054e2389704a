"""Prefill and decoding speed, on experts, hybrids and long contexts.

A row's servers all run at once, and take turns request by request, since a shared machine's speed
drifts by the minute. In the rows that speculate, each round has prompts that no server has seen.
Each result is appended to RESULTS, and what is there is not measured again, so the command can be
stopped and run again. A ratio is Foredraft's speed over the best of the peers' settings, as a
geometric mean over the rounds that both ran. Answers are greedy, unless the row's name has a
temperature. The starter's rows take their prompts from the two files of `--prompts`.

What speculation gains depends on the text. So a peer that counts other prompt tokens than Foredraft
is left out of that round, and the report says in how many rounds the answers were the same.
"""

import contextlib
import itertools
import sysconfig
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.race import servers
from benchmarks.race.results import Results
from benchmarks.race.servers import DRAFTING, OURS, PLAIN, SPECULATING
from benchmarks.race.standings import report
from benchmarks.unseen import unseen_prompts
from foredraft.bench.live import Settings, request_body
from foredraft.bench.reply import read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import WARM_UP, Prompt, load_prompts, select
from foredraft.contracts.errors import BenchError

CONTEXT, MOST_ROUNDS = 8192, 6
# Longer than the server waits before it trains. Idle servers stay under this share of a core.
QUIET_SECONDS, QUIET_PERCENT = 1.5, 5
MOST_QUIET_CHECKS = 80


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


def serving(name, row, options):
    model, draft = options.models[row.model], options.models.get(row.draft)
    if name == OURS:
        draft = draft if row.is_starter else None
        return servers.foredraft(model, options, draft=draft, ctx_size=CONTEXT)
    flags = ["-md", draft] if name in DRAFTING else []
    return servers.peer(name, model, options, "-c", CONTEXT, *flags)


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
    processes = psutil.Process().children(recursive=True)
    for _ in range(MOST_QUIET_CHECKS):
        for process in processes:
            process.cpu_percent()
        time.sleep(QUIET_SECONDS)
        if sum(process.cpu_percent() for process in processes) < QUIET_PERCENT:
            return
    busiest = max(processes, key=lambda process: process.cpu_percent(QUIET_SECONDS))
    raise BenchError(f"{busiest.name()} stays busy while idle, so no turn would be fair")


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


def race(label, options, results):
    """Yields the row's missing results. A server that fails leaves the row."""
    row, running, failed = ROWS[label], {}, set()
    peers = [name for name in row.peers() if servers.program_of(name, options)]
    names = [OURS, *(name for name in peers if name in (options.peers or peers))]
    with contextlib.ExitStack() as stack:
        for turn in range(options.rounds):
            prompts = prompts_of(row, turn, options.prompts)
            for prompt, name in itertools.product(prompts, names[:: (-1) ** turn]):
                key = {"row": label, "round": turn, "server": name, "workload": prompt.workload}
                if name in failed or results.has(key):
                    continue
                try:
                    if name not in running:
                        running[name] = stack.enter_context(serving(name, row, options))
                        ask(name, running[name], row, warm_up_of(row), 8)
                    yield key | measure(name, running[name], row, prompt, options)
                except BenchError as error:
                    failed.add(name)
                    yield key | {"speeds": {}, "error": str(error)}


MODELS = sorted({name for row in ROWS.values() for name in (row.model, row.draft) if name})


def add_arguments(parser):
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", nargs="+", default=[], help=f"NAME=FILE, of {MODELS}")
    parser.add_argument("--prompts", type=Path, nargs=2, help="Spec-Bench's and HumanEval's")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="+", choices=servers.PEERS)
    parser.add_argument(
        "--rounds", type=int, choices=range(1, MOST_ROUNDS + 1), default=MOST_ROUNDS
    )
    parser.add_argument("--max-tokens", type=int, default=128)


def run(options):
    pairs = (given.partition("=") for given in options.model)
    options.models = {name: Path(file).resolve() for name, _, file in pairs}
    if unknown := options.models.keys() - set(MODELS):
        raise BenchError(f"No row uses a model named {min(unknown)!r}. The names are {MODELS}.")
    labels = [label for label in options.rows if ROWS[label].model in options.models]
    if any(ROWS[label].is_starter for label in labels) and not options.prompts:
        raise BenchError("The starter's rows need --prompts.")
    results = Results(options.results)
    for label in labels:
        for result in race(label, options, results):
            results.add(result)
    print(*report(results.all), sep="\n")
