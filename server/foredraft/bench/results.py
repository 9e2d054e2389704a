"""The figures for each workload and target."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import geometric_mean

from foredraft.bench.estimates import Estimate, Latency, latency, share, with_interval, with_range
from foredraft.bench.live import Turn
from foredraft.bench.reply import Reply, Speculation

ALL_WORKLOADS = "(all)"
# By prompt name and repeat.
Replies = Mapping[tuple[str, int], Reply]


@dataclass(frozen=True)
class Drafting:
    acceptance_rate: float | None
    acceptance_length: float | None
    # For each position, the share of drafts that were accepted that far.
    acceptance_by_position: tuple[float, ...]
    overhead_ratio: float | None
    estimated_speedup: float | None


@dataclass(frozen=True)
class Result:
    """Speeds are in tokens a second. A replay leaves out what it cannot know."""

    workload: str
    label: str
    requests: int
    completion_tokens: int
    decode_speed: Estimate | None
    decode_ratio: Estimate | None
    drafting: Drafting | None
    failures: int = 0
    # All decoded tokens over all decode time, where long answers weigh more.
    pooled_decode_speed: float | None = None
    same_text: float | None = None
    prefill_speed: float | None = None
    prefill_ratio: float | None = None
    throughput: float | None = None
    throughput_ratio: float | None = None
    time_to_first_token: Latency | None = None
    time_between_tokens: Latency | None = None


def summarise(turns: Sequence[Turn], labels: Sequence[str], baseline: str) -> list[Result]:
    workloads = list(dict.fromkeys(turn.workload for turn in turns))
    results = []
    for workload in [*workloads, ALL_WORKLOADS] if len(workloads) > 1 else workloads:
        chosen = [turn for turn in turns if workload in (turn.workload, ALL_WORKLOADS)]
        reference = _replies([turn for turn in chosen if turn.label == baseline])
        by_label = {
            label: _result(workload, own, {} if label == baseline else reference)
            for label in labels
            if (own := [turn for turn in chosen if turn.label == label])
        }
        results += [_compared(result, by_label.get(baseline)) for result in by_label.values()]
    return results


def _compared(result: Result, baseline: Result | None) -> Result:
    """Totals compare only when both sides answered the same requests."""
    if baseline is None or baseline is result or baseline.requests != result.requests:
        return result
    if baseline.failures or result.failures:
        return result
    return replace(
        result,
        prefill_ratio=share(result.prefill_speed or 0, baseline.prefill_speed or 0),
        throughput_ratio=share(result.throughput or 0, baseline.throughput or 0),
    )


def drafting_of(parts: Sequence[tuple[Speculation, float]]) -> Drafting | None:
    """From each request's figures and its decode time."""
    if not parts:
        return None
    reports = [report for report, _ in parts]
    drafts = sum(report.drafts or 0 for report in reports)
    accepted = sum(report.accepted_tokens for report in reports)
    positions = zip_longest(*(report.accepted_per_position for report in reports), fillvalue=0)
    timed = [(r.overhead_ratio, seconds) for r, seconds in parts if r.overhead_ratio is not None]
    speedups = [report.estimated_speedup for report in reports if report.estimated_speedup]
    return Drafting(
        acceptance_rate=share(accepted, sum(report.draft_tokens for report in reports)),
        acceptance_length=share(drafts + accepted, drafts),
        acceptance_by_position=tuple(sum(counts) / drafts for counts in positions if drafts),
        overhead_ratio=share(sum(r * seconds for r, seconds in timed), sum(s for _, s in timed)),
        estimated_speedup=geometric_mean(speedups) if speedups else None,
    )


def speed_ratio(turns: Sequence[Turn], label: str, reference: str) -> Estimate | None:
    """One target's decode speed over another's, prompt by prompt."""
    ours, theirs = ([turn for turn in turns if turn.label == each] for each in (label, reference))
    return _paired_ratio(_replies(ours), _replies(theirs))


def _replies(turns: Sequence[Turn]) -> Replies:
    samples = [sample for turn in turns for sample in turn.samples]
    return {(sample.prompt.name, sample.repeat): sample.reply for sample in samples if sample.reply}


def _result(workload: str, turns: Sequence[Turn], reference: Replies) -> Result:
    by_key = _replies(turns)
    replies = list(by_key.values())
    decoded = [reply for reply in replies if reply.decode_speed]
    requests = sum(len(turn.samples) for turn in turns)
    tokens = sum(reply.completion_tokens for reply in replies)
    matches = [by_key[key].text == reference[key].text for key in by_key if key in reference]
    return Result(
        workload=workload,
        label=turns[0].label,
        requests=requests,
        failures=requests - len(replies),
        completion_tokens=tokens,
        decode_speed=with_range([speed for reply in replies if (speed := reply.decode_speed)]),
        decode_ratio=_paired_ratio(by_key, reference),
        drafting=drafting_of([(r.speculation, r.decode_seconds) for r in replies if r.speculation]),
        pooled_decode_speed=share(
            sum(reply.completion_tokens - 1 for reply in decoded),
            sum(reply.decode_seconds for reply in decoded),
        ),
        same_text=share(sum(matches), len(matches)),
        prefill_speed=share(
            sum(reply.prompt_tokens - reply.cached_tokens for reply in replies),
            sum(reply.first_token_seconds for reply in replies),
        ),
        throughput=share(tokens, sum(turn.seconds for turn in turns)),
        time_to_first_token=latency([reply.first_token_seconds for reply in replies]),
        time_between_tokens=latency([gap for reply in replies for gap in reply.token_gaps]),
    )


def _paired_ratio(replies: Replies, reference: Replies) -> Estimate | None:
    """A prompt's repeats are not independent evidence, so each prompt counts once."""
    by_prompt = defaultdict(list)
    for key in sorted(replies.keys() & reference.keys()):
        if (ours := replies[key].decode_speed) and (theirs := reference[key].decode_speed):
            by_prompt[key[0]].append(ours / theirs)
    return with_interval([geometric_mean(ratios) for ratios in by_prompt.values()])
