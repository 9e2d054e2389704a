"""Prefill and decoding speed, on experts, hybrids, MTP heads and long contexts.

A row's servers all run at once, and take turns request by request, since a shared machine's speed
drifts by the minute. In the rows that speculate, each round has prompts that no server has seen.
Each result is appended to RESULTS, and what is there is not measured again, so the command can be
stopped and run again, and `--seconds` stops it between rounds. A ratio is Foredraft's speed over
the best of a peer's settings, as a geometric mean over the rounds that both ran. Answers are
greedy, unless the row's name has a temperature. The starter's rows take their prompts from the two
files of `--prompts`. The `mtp` rows need the model of recital.py, whose acceptance is built in.

What speculation gains depends on the text. So a peer that counts other prompt tokens than Foredraft
is left out of that round, and the report says in how many rounds the answers were the same.
"""

import contextlib
import itertools
import math
import sysconfig
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil

from benchmarks.race import servers
from benchmarks.race.recital import recital_prompt, recite
from benchmarks.race.results import Results
from benchmarks.race.servers import DRAFTING, MTP, OURS, PLAIN, SPECULATING
from benchmarks.race.standings import report
from benchmarks.unseen import unseen_prompts
from foredraft.bench.live import Settings, request_body
from foredraft.bench.reply import read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import WARM_UP, Prompt, load_prompts, select
from foredraft.contracts.errors import BenchError
from foredraft.llama.vocabulary import LlamaVocabulary

CONTEXT, MOST_ROUNDS = 8192, 6
# Longer than the server waits before it trains. Idle servers stay under this share of a core.
QUIET_SECONDS, QUIET_PERCENT = 1.5, 5
MOST_QUIET_CHECKS = 80
HEADLESS = f"{OURS} without the head"
_ONE_TOKEN = {"spec_type": "draft-mtp", "schedule": "fixed", "draft_max": 1}
# Entrants that are another's server, with these fields in their requests.
VARIANTS = {
    f"{OURS} none": (OURS, {"speculative_config": {"spec_type": "none"}}),
    f"{OURS} mtp-1": (OURS, {"speculative_config": _ONE_TOKEN}),
    **{f"ik mtp-{length}": ("ik mtp", {"speculative.n_max": length}) for length in (1, 2, 3, 4)},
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
    workloads: tuple[str, ...] = ("edits", "tool-calls")
    # SmolLM3 skips its reasoning under a system message other than its template's own.
    keeps_system: bool = True
    # The tokens of source code before a recital, and whether it is they that are timed.
    context: int = 0
    times_prefill: bool = False

    def rivals(self):
        if self.times_prefill:
            return [HEADLESS, f"{OURS} none", "ik mtp-3", "llama-server mtp-3"]
        if self.context:
            return [*VARIANTS, *(name for name in MTP if name != "ik mtp")]
        if self.characters:
            return PLAIN
        return {"ik": PLAIN["ik"], **SPECULATING, **(DRAFTING if self.draft else {})}


_STARTER = Row(
    "smollm2", draft="smollm2-draft", is_starter=True, workloads=("prose", "new-code", "grounded")
)
ROWS = {
    "shaped-1200": Row("shaped", 4_400),
    "shaped-7000": Row("shaped", 24_400),
    "mxfp4-1200": Row("shaped-mxfp4", 4_400),
    "granite-7600": Row("granite", 26_600),
    "granite-short": Row("granite"),
    "smollm2-short": Row("smollm2", draft="smollm2-draft"),
    "smollm2-starter": _STARTER,
    "smollm2-starter-0.8": replace(_STARTER, temperature=0.8),
    "smollm3-reasoning": Row("smollm3", workloads=("prose", "new-code"), keeps_system=False),
    "mtp-short": Row("shaped-mtp", context=100),
    "mtp-20000": Row("shaped-mtp", context=20_000),
    # Foredraft's head has seen all of a prompt of this length by the first token.
    "mtp-prefill": Row("shaped-mtp", context=4_600, times_prefill=True),
}


open_vocabulary = cache(LlamaVocabulary.open)


def serving(name, row, options):
    model, draft = options.models[row.model], options.models.get(row.draft)
    context = max(CONTEXT, row.context + 2048)
    if name == HEADLESS:
        return servers.foredraft(model, options, spec_type="none", ctx_size=context)
    if name == OURS:
        draft = draft if row.is_starter else None
        return servers.foredraft(model, options, draft=draft, ctx_size=context)
    flags = ["-md", draft] if name in DRAFTING else []
    return servers.peer(name, model, options, "-c", context, *flags)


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


def prompts_of(row, turn, options):
    if row.context:
        # Its messages are token ids.
        vocabulary = open_vocabulary(options.models[row.model])
        return [Prompt("recital", "recital", recital_prompt(vocabulary, row.context, turn + 1))]
    if row.is_starter:
        # A temperature gets other prompts.
        first = MOST_ROUNDS if row.temperature else 0
        return [
            replace(list(unseen_prompts(options.prompts, name))[first + turn], workload=name)
            for name in row.workloads
        ]
    if not row.characters:
        prompts = [select(load_prompts(), [name], None)[turn] for name in row.workloads]
        return [p if row.keeps_system else replace(p, messages=p.messages[-1:]) for p in prompts]
    code = Path(sysconfig.get_path("stdlib"), "statistics.py").read_text("utf-8")
    message = {"role": "user", "content": f"{code[: row.characters]}\n\nExplain this."}
    return [Prompt("long", "long", (message,))]


def warm_up(name, server, row, options):
    """Random weights may answer a chat with broken UTF-8, which ik_llama.cpp aborts on."""
    if row.context:
        # Where decoding is timed, this leaves the context in the cache.
        context = 600 if row.times_prefill else row.context
        [prompt] = prompts_of(replace(row, context=context), -1, options)
        recite(server, prompt.messages, 8, {})
    elif row.characters:
        ask(name, server, row, prompts_of(replace(row, characters=800), 0, options)[0], 8)
    else:
        ask(name, server, row, WARM_UP, 8)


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
    if row.context:
        fields = VARIANTS.get(name, (name, {}))[1] | {"cache_prompt": not row.times_prefill}
        result = recite(
            server, prompt.messages, 2 if row.times_prefill else options.max_tokens, fields
        )
        timed = "prefill" if row.times_prefill else "decode"
        return result | {"speeds": {timed: result["speeds"][timed]}}
    reply = ask(name, server, row, prompt, options.max_tokens)
    if row.is_starter and name == OURS:
        wait_for_quiet()
    speeds = {prompt.workload: reply.decode_speed}
    if row.characters:
        prefill = (reply.prompt_tokens - reply.cached_tokens) / reply.first_token_seconds
        speeds = {"prefill": prefill, "plain decode": reply.decode_speed}
    return {"speeds": speeds, "prompt_tokens": reply.prompt_tokens, "text": reply.text}


def race(label, options, results, deadline):
    """Yields the row's missing results. A server that fails leaves the row."""
    row, running, failed = ROWS[label], {}, set()
    rivals = [n for n in row.rivals() if n.startswith(OURS) or servers.program_of(n, options)]
    names = [OURS, *(name for name in rivals if name in (options.peers or rivals))]
    longest = 0
    with contextlib.ExitStack() as stack:
        for turn in range(options.rounds):
            if time.monotonic() + longest > deadline:
                return
            prompts, seconds = prompts_of(row, turn, options), 0
            for prompt, name in itertools.product(prompts, names[:: (-1) ** turn]):
                key = {"row": label, "round": turn, "server": name, "workload": prompt.workload}
                if name in failed or results.has(key):
                    continue
                try:
                    if (host := VARIANTS.get(name, (name,))[0]) not in running:
                        running[host] = stack.enter_context(serving(host, row, options))
                        warm_up(host, running[host], row, options)
                    started = time.monotonic()
                    yield key | measure(name, running[host], row, prompt, options)
                    seconds += time.monotonic() - started
                except BenchError as error:
                    failed.add(name)
                    yield key | {"speeds": {}, "error": str(error)}
            longest = max(longest, seconds)


MODELS = sorted({name for row in ROWS.values() for name in (row.model, row.draft) if name})


def add_arguments(parser):
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", nargs="+", default=[], help=f"NAME=FILE, of {MODELS}")
    parser.add_argument("--prompts", type=Path, nargs=2, help="Spec-Bench's and HumanEval's")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="+", choices=[*servers.PEERS, *VARIANTS, HEADLESS])
    parser.add_argument(
        "--rounds", type=int, choices=range(1, MOST_ROUNDS + 1), default=MOST_ROUNDS
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=math.inf, help="to run for, at most")


def run(options):
    pairs = (given.partition("=") for given in options.model)
    options.models = {name: Path(file).resolve() for name, _, file in pairs}
    if unknown := options.models.keys() - set(MODELS):
        raise BenchError(f"No row uses a model named {min(unknown)!r}. The names are {MODELS}.")
    labels = [label for label in options.rows if ROWS[label].model in options.models]
    if any(ROWS[label].is_starter for label in labels) and not options.prompts:
        raise BenchError("The starter's rows need --prompts.")
    results, deadline = Results(options.results), time.monotonic() + options.seconds
    for label in labels:
        for result in race(label, options, results, deadline):
            results.add(result)
    print(*report(results.all), sep="\n")
