"""Chooses threads and flash attention by measurement, and remembers the choice."""

import random
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from foredraft.contracts.runner import BatchEntry
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.measure.records import Disturbance, Measurement, Record
from foredraft.platform import limits
from foredraft.platform.topology import performance_cores

# Attention is timed after this much context, or what a slow model computes in the time allowed.
_CONTEXT, _CHUNK, _FILL_SECONDS = 512, 64, 3.0
_ROUNDS, _ROUNDS_SECONDS = 5, 3.0
# The usual choice stands unless another beats it by this factor.
_CLEAR_WIN = 1.05


@dataclass(frozen=True)
class Tuning(Measurement):
    threads: int
    batch_threads: int
    flash_attn: bool


def thread_counts() -> list[int]:
    """The counts worth trying, the usual best first."""
    logical, usable = psutil.cpu_count() or 1, limits.usable_cores()
    physical = min(usable, psutil.cpu_count(logical=False) or logical)
    counts = (physical, usable, min(usable, performance_cores()), physical * 3 // 4, physical // 2)
    return list(dict.fromkeys(count for count in counts if count))


def tune(
    model: LlamaModel,
    settings: ContextSettings,
    threads: int | None,
    flash_attn: bool | None,
    folder: Path | None,
    setup: str,
    watch: Disturbance,
) -> Tuning:
    """Measures what is given as None.

    `setup` names the devices and the kernels, and `watch` began with the load.
    """
    counts = [threads] if threads else thread_counts()
    modes = [True, False] if flash_attn is None else [flash_attn]
    if len(counts) == len(modes) == 1:
        return Tuning(counts[0], counts[0], modes[0])
    cache = settings.cache_type_k, settings.cache_type_v
    record = Record(Tuning, folder, model.path, setup, counts, modes, cache)
    known = record.read()
    if known and {known.threads, known.batch_threads} <= set(counts) and known.flash_attn in modes:
        return known
    # A disturbed trial's counts are not used, and every load on a busy machine would wait for it.
    if len(modes) == 1 and watch.is_likely():
        return Tuning(counts[0], counts[0], modes[0], disturbed=True)
    disturbance = Disturbance()
    with closing(_Trial(model, settings)) as trial:
        tuning = trial.run(counts, modes)
    if disturbance.happened():
        # Fewer threads look best then, but these counts are for when the cores are free.
        return Tuning(counts[0], counts[0], tuning.flash_attn, disturbed=True)
    record.write(tuning)
    return tuning


class _Trial:
    def __init__(self, model: LlamaModel, settings: ContextSettings) -> None:
        self._model = model
        self._settings = replace(
            settings, cells=2048, slots=1, snapshots=0, spare_branches=0, expert_cache_bytes=0
        )
        self._runners: dict[bool, LlamaRunner] = {}
        self._pick = random.Random(0).randrange

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def run(self, counts: list[int], modes: list[bool]) -> Tuning:
        self._runners = {
            m: LlamaRunner(self._model, replace(self._settings, flash_attn=m)) for m in modes
        }
        options = [(modes[0], count) for count in counts]
        _, threads = self._fastest(options, (1, 1))
        _, batch_threads = self._fastest(options, (16,))
        if len(modes) > 1:
            deadline = time.perf_counter() + _FILL_SECONDS
            while self._runners[True].held(0) < _CONTEXT and time.perf_counter() < deadline:
                for mode in modes:
                    self._timed(mode, batch_threads, _CHUNK)
        flash_attn, _ = self._fastest([(mode, threads) for mode in modes], (1, 4))
        return Tuning(threads, batch_threads, flash_attn)

    def _fastest(
        self, options: list[tuple[bool, int]], widths: tuple[int, ...]
    ) -> tuple[bool, int]:
        if len(options) == 1:
            return options[0]
        timings: dict[tuple[bool, int], list[float]] = {option: [] for option in options}
        deadline = time.perf_counter() + _ROUNDS_SECONDS
        for round_number in range(_ROUNDS):
            if round_number > 1 and time.perf_counter() > deadline:
                break
            for option in options:
                timings[option].append(sum(self._timed(*option, rows) for rows in widths))
        fastest = min(options, key=lambda option: min(timings[option]))
        is_clear = all(
            usual > _CLEAR_WIN * other
            for usual, other in zip(
                sorted(timings[options[0]])[:3], sorted(timings[fastest]), strict=False
            )
        )
        return fastest if is_clear else options[0]

    def _timed(self, flash_attn: bool, threads: int, rows: int) -> float:
        runner = self._runners[flash_attn]
        runner.set_threads(threads, threads)
        rows = min(rows, runner.limits.batch_rows)
        tokens = [self._pick(self._model.vocabulary.size) for _ in range(rows)]
        return runner.submit([BatchEntry(0, runner.held(0), tokens, outputs=True)]).wait().seconds
