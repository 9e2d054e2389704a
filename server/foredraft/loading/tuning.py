"""Chooses threads and flash attention by measurement, and remembers the choice."""

import contextlib
import hashlib
import json
import os
import platform
import random
import time
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

import psutil

from foredraft.contracts.runner import BatchEntry
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner

# Attention is timed after this much context, or what a slow model computes in the time allowed.
_CONTEXT, _CHUNK, _FILL_SECONDS = 512, 64, 3.0
_ROUNDS, _ROUNDS_SECONDS = 5, 3.0
# The usual choice stands unless another beats it by this factor.
_CLEAR_WIN = 1.05
# Other programs that use more than this share of the machine make fewer threads look best.
_BUSY_SHARE = 0.15


@dataclass(frozen=True)
class Tuning:
    threads: int
    batch_threads: int
    flash_attn: bool
    # Whether the machine was busy with other work, so that this is not worth remembering.
    disturbed: bool = False


def thread_counts() -> list[int]:
    """The counts worth trying, the usual best first."""
    logical = psutil.cpu_count() or 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        usable = min(usable, max(1, int(quota) // int(period)))
    physical = min(usable, psutil.cpu_count(logical=False) or logical)
    counts = (physical, usable, physical * 3 // 4, physical // 2)
    return list(dict.fromkeys(count for count in counts if count))


def tune(
    model: LlamaModel,
    settings: ContextSettings,
    threads: int | None,
    flash_attn: bool | None,
    folder: Path | None,
    setup: str,
) -> Tuning:
    """Measures what is given as None. `setup` names the devices and the kernels."""
    counts = [threads] if threads else thread_counts()
    modes = [True, False] if flash_attn is None else [flash_attn]
    if len(counts) == len(modes) == 1:
        return Tuning(counts[0], counts[0], modes[0])
    stat = model.path.stat()
    facts = [model.path.resolve(), stat.st_size, stat.st_mtime_ns, platform.node(), setup]
    facts += [
        version("llama-cpp-python"),
        counts,
        modes,
        settings.cache_type_k,
        settings.cache_type_v,
    ]
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    file = folder / f"{name}.json" if folder else None
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = Tuning(**json.loads(file.read_text())) if file else None
        if (
            known
            and {known.threads, known.batch_threads} <= set(counts)
            and known.flash_attn in modes
        ):
            return known
    trial, started, others = _Trial(model, settings), time.perf_counter(), _others_cpu_seconds()
    try:
        tuning = trial.run(counts, modes)
    finally:
        trial.close()
    capacity = (time.perf_counter() - started) * (psutil.cpu_count() or 1)
    if _others_cpu_seconds() - others > _BUSY_SHARE * capacity:
        return replace(tuning, disturbed=True)
    if file:
        # A torn or missing file only means measuring again.
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(asdict(tuning)))
    return tuning


def _others_cpu_seconds() -> float:
    machine = psutil.cpu_times()
    return float(machine.user + machine.system + getattr(machine, "nice", 0)) - time.process_time()


class _Trial:
    def __init__(self, model: LlamaModel, settings: ContextSettings) -> None:
        self._model = model
        self._settings = replace(settings, cells=2048, slots=1, snapshots=0, spare_branches=0)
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
        started = time.perf_counter()
        runner.decode([BatchEntry(0, runner.held(0), tokens, outputs=True)])
        return time.perf_counter() - started
