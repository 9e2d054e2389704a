"""The `timings` and `speculation` objects that every dialect's reply carries."""

from dataclasses import asdict
from typing import Any

from foredraft.contracts.events import PrefillProgress, RequestStats
from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats


def figures(stats: RequestStats) -> dict[str, Any]:
    return {"timings": timings(stats), "speculation": speculation(stats.speculation)}


def timings(stats: RequestStats) -> dict[str, Any]:
    """llama-server's fields, with `queue_ms` and `cache_miss`."""
    drafts = stats.speculation.total
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": stats.prompt_tokens - stats.cached_tokens,
        "prompt_ms": 1000 * stats.prefill_seconds,
        "prompt_per_token_ms": _milliseconds_each(stats.prompt_tokens_per_second),
        "prompt_per_second": stats.prompt_tokens_per_second,
        "predicted_n": stats.completion_tokens,
        "predicted_ms": 1000 * stats.decode_seconds,
        "predicted_per_token_ms": _milliseconds_each(stats.tokens_per_second),
        "predicted_per_second": stats.tokens_per_second,
        "draft_n": drafts.draft_tokens,
        "draft_n_accepted": drafts.accepted_tokens,
        "queue_ms": 1000 * stats.queue_seconds,
        "cache_miss": stats.cache_miss and asdict(stats.cache_miss),
    }


def prompt_progress(progress: PrefillProgress) -> dict[str, int]:
    """llama-server's fields."""
    return {
        "total": progress.total,
        "cache": progress.cached,
        "processed": progress.processed,
        "time_ms": round(1000 * progress.seconds),
    }


def speculation(stats: SpeculationStats) -> dict[str, Any]:
    cap = stats.draft_max_capped_at
    return {
        **({} if cap is None else {"draft_max_capped_at": cap}),
        **_drafts(stats.total),
        "overhead_ratio": stats.overhead_ratio,
        "estimated_speedup": stats.estimated_speedup,
        "by_drafter": {name: _drafts(each) for name, each in stats.by_drafter.items()},
    }


def _drafts(stats: DraftStats) -> dict[str, Any]:
    return {
        "drafts": stats.drafts,
        "draft_tokens": stats.draft_tokens,
        "accepted_tokens": stats.accepted_tokens,
        "acceptance_rate": stats.acceptance_rate,
        "acceptance_length": stats.acceptance_length,
        "accepted_per_position": list(stats.accepted_per_position),
        "overhead_ms": 1000 * stats.overhead_seconds,
        "overhead_ms_by_phase": {
            phase: 1000 * seconds for phase, seconds in overhead_by_phase(stats).items()
        },
    }


def overhead_by_phase(stats: DraftStats) -> dict[str, float]:
    return {
        "draft": stats.draft_seconds,
        "verify": stats.verify_seconds,
        "rollback": stats.rollback_seconds,
    }


def _milliseconds_each(per_second: float) -> float:
    return 1000 / per_second if per_second else 0.0
