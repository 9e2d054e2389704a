"""The table of a race: Foredraft's speed over that of each peer's best setting, and of its own."""

from collections import defaultdict
from statistics import geometric_mean, median

from benchmarks.race.servers import OURS

COLUMNS = (
    "Row",
    "Measure",
    "Against",
    "Its tok/s",
    "Foredraft, tok/s",
    "Ratio (range)",
    "Rounds",
    "Same answer",
)


def request_of(result):
    return result["row"], result["round"], result["workload"]


def rival_of(name):
    """A peer's settings compete with each other, and each of Foredraft's own stands alone."""
    return name if name.startswith(OURS) else name.split()[0]


def pair_up(results):
    """By measure, rival and setting: its result and ours in each round; and what has no pair."""
    ours = {request_of(r): r for r in results if r["server"] == OURS and "error" not in r}
    pairs, left_out = defaultdict(lambda: defaultdict(list)), []
    for result in results:
        own, problem = ours.get(request_of(result)), result.get("error")
        if not problem and own and result["prompt_tokens"] != own["prompt_tokens"]:
            problem = f"its prompt had {result['prompt_tokens']} tokens, not {own['prompt_tokens']}"
        if problem:
            left_out.append(f"Left out: {result['server']} on {result['row']}: {problem}")
        elif own and result is not own:
            for measure in result["speeds"]:
                name = result["server"]
                pairs[result["row"], measure, rival_of(name)][name].append((result, own))
    return pairs, left_out


def same_answer(one, other):
    """ik_llama.cpp stops a token or two off the limit when it speculates, and keeps the line
    break before a model's first word."""
    shorter, longer = sorted((one["text"].strip(), other["text"].strip()), key=len)
    return longer.startswith(shorter)


def standing(measure, pairs):
    """The ratio over one setting, and the cells from its speed on."""
    speeds = [(peer["speeds"][measure], own["speeds"][measure]) for peer, own in pairs]
    ratios = [own / peer for peer, own in speeds]
    ratio = geometric_mean(ratios)
    return ratio, (
        *(f"{geometric_mean(column):.1f}" for column in zip(*speeds, strict=True)),
        f"{ratio:.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        str(len(pairs)),
        str(sum(same_answer(peer, own) for peer, own in pairs)),
    )


def drafting_times(results):
    times = defaultdict(list)
    for result in results:
        if "draft_ms" in result and "decode" in result["speeds"]:
            times[result["row"], result["server"]].append(result["draft_ms"])
    return [
        f"Drafting: {name} on {row}: {median(ms):.2f} ms a step ({min(ms):.2f}-{max(ms):.2f})"
        for (row, name), ms in times.items()
    ]


def report(results):
    pairs, left_out = pair_up(results)
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for (label, measure, _), settings in pairs.items():
        (_, cells), best = min((standing(measure, own), name) for name, own in settings.items())
        rows.append((label, measure, f"`{best}`", *cells))
    return [f"| {' | '.join(row)} |" for row in rows] + drafting_times(results) + left_out
