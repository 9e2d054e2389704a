"""Tries a GPU's cache of experts against the plain way: whether it is right, and whether it pays.

That depends on how often the model's tokens call for the same experts, which no header says.
"""

import logging
import random
import statistics
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
from pydantic import PositiveFloat

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.contracts.runner import BatchEntry, Logits
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.fit.planner import LoadPlan
from foredraft.loading.measure.passes import sample_tokens, time_pass
from foredraft.loading.measure.records import Measurement, Record
from foredraft.loading.self_test import same_logits

_log = logging.getLogger("foredraft.engine")

_CPU_SHARES = (0.0, 0.5, 0.9)
# A pass is as wide as a usual draft. The first third of the text only warms the cache.
_ROWS, _PASSES = 4, 48
# The CPU takes its share only once the cache is full, so unrelated tokens go first.
_FILL_ROWS, _FILL_PASSES = 16, 8
# What a cache must gain beyond the plan's figure, so that noise does not choose it.
_CLEAR_GAIN = 0.05


@dataclass(frozen=True)
class CacheTrial(Measurement):
    fault: str | None
    cpu_share: float = 0.0
    # A pass's time with the cache, and with every expert found in it, over that without one.
    cached: PositiveFloat = 1.0
    all_hits: PositiveFloat = 1.0


def trial_record(spec: ModelSpec, plan: LoadPlan, kernels: str) -> Record[CacheTrial]:
    """Free memory differs a little from load to load, and with it the cache's size."""
    options = spec.recipe.recipe_options
    size = round(plan.settings.expert_cache_bytes / _host_bytes(plan.placement), 1)
    conditions = plan.layout.identity, kernels, size, spec.lora, options.mmap, options.threads
    return Record(
        CacheTrial, spec.tuning_folder, spec.main_path, conditions, options.expert_cache_cpu_share
    )


def after_trial(plan: LoadPlan, trial: CacheTrial) -> LoadPlan:
    """The plan that stands, with or without its cache."""
    without = plan.without_expert_cache
    assert without is not None
    if trial.fault:
        notes = (*without.placement.notes, f"The cache of experts is off, since {trial.fault}.")
        return replace(without, placement=replace(without.placement, notes=notes))
    # A resident layer takes about as long as one whose experts are all in the cache.
    on_cpu = _host_bytes(without.placement) / _host_bytes(plan.placement)
    gain = 1 - trial.cached / (on_cpu + (1 - on_cpu) * trial.all_hits)
    pays = plan.least_cache_gain is None or gain >= plan.least_cache_gain + _CLEAR_GAIN
    _log.info(
        "With a cache of experts a short pass takes %.2f of its time without. The cache is %s.",
        1 - gain,
        "used" if pays else "not used",
    )
    if not pays:
        return without
    settings = replace(plan.settings, expert_cache_cpu_share=trial.cpu_share)
    return replace(plan, settings=settings, without_expert_cache=None)


def _host_bytes(placement: Placement) -> int:
    return placement.devices[-1].expert_bytes


def try_cache(model: LlamaModel, settings: ContextSettings, cpu_share: float | None) -> CacheTrial:
    """It finds the CPU's best share, unless that is given."""
    settings = replace(
        settings,
        cells=_ROWS * _PASSES,
        slots=1,
        batch_rows=_FILL_ROWS,
        ubatch_rows=_FILL_ROWS,
        snapshots=0,
        spare_branches=0,
        candidate_rows=0,
    )
    text = list(islice(cycle(sample_tokens(model)), _ROWS * _PASSES))
    with closing(LlamaRunner(model, replace(settings, expert_cache_bytes=0))) as runner:
        plain, expected = _read(runner, text)
    seconds, all_hits = {}, plain
    try:
        for share in _CPU_SHARES if cpu_share is None else {0.0, cpu_share}:
            settings = replace(settings, expert_cache_cpu_share=share)
            with closing(LlamaRunner(model, settings)) as runner:
                _fill(runner)
                seconds[share], logits = _read(runner, text)
                if not same_logits(logits, expected):
                    return CacheTrial("it changed the model's logits")
                if not share:
                    all_hits = min(_read(runner, text[:_ROWS])[0] for _ in range(8))
    except (ModelLoadError, ModelFailedError) as error:
        return CacheTrial(f"it failed: {error}")
    best = min(seconds, key=seconds.__getitem__) if cpu_share is None else cpu_share
    return CacheTrial(None, best, seconds[best] / plain, all_hits / plain)


def _fill(runner: LlamaRunner) -> None:
    pick, size = random.Random(0).randrange, runner.model.vocabulary.size
    for _ in range(_FILL_PASSES):
        time_pass(runner, [pick(size) for _ in range(_FILL_ROWS)])


def _read(runner: LlamaRunner, text: list[int]) -> tuple[float, Logits]:
    """The mean time of a pass, without stalls, and the last logits of each."""
    times, rows = [], []
    for start in range(0, len(text), _ROWS):
        entry = BatchEntry(0, start, text[start : start + _ROWS], outputs=True)
        output = runner.submit([entry]).wait()
        times.append(output.seconds)
        rows.append(output.values[0].copy())
    runner.truncate(0, 0)
    warm = sorted(times[len(times) // 3 :])
    return statistics.fmean(warm[: len(warm) - len(warm) // 8]), np.stack(rows)
