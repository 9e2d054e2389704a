"""The step: schedule, draft, decode, verify, commit. Plain decoding is an empty draft."""

from collections.abc import Callable
from dataclasses import replace

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.events import ChoiceProgress, Event
from foredraft.contracts.images import ImageChunk, ImageEncoder
from foredraft.contracts.model import EngineInfo, ModelEngine, SchedulerStats
from foredraft.contracts.requests import GenerationRequest, IdlePrefillRequest, Image
from foredraft.contracts.runner import CellLayout
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.entries import EntryBuilder
from foredraft.engine.idle_prefill import IdlePrefill
from foredraft.engine.input_processor import InputProcessor
from foredraft.engine.model_runner import ModelRunner, verify
from foredraft.engine.output_processor import OutputProcessor
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.sequence import RequestFailedError, Sequence
from foredraft.engine.step_stats import StepStats
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.disk import DiskStore
from foredraft.kv_cache.prefix_cache import PrefixCache
from foredraft.sampling.grammar_tokenizer import tokenizer_for
from foredraft.speculation.drafter import RowReader
from foredraft.speculation.speculator import Speculator


class Engine(ModelEngine):
    def __init__(
        self,
        info: EngineInfo,
        kv_cache: KvCache,
        vocabulary: Vocabulary,
        speculator: Speculator,
        *,
        layout: CellLayout | None = None,
        disk: DiskStore | None = None,
        image_encoder: ImageEncoder | None = None,
        suppressed_tokens: tuple[int, ...] = (),
        wants_invariance: bool = False,
    ) -> None:
        """The GGUF says that `suppressed_tokens` are never to be sampled."""
        limits, cost_model = kv_cache.limits, speculator.cost_model
        self.info = info
        self.kv_cache = kv_cache
        self.speculator = speculator
        self.prefix_cache = PrefixCache(kv_cache, info.prefix_cache_bytes, cost_model, layout, disk)
        self.input = InputProcessor(
            info.context_size, limits, vocabulary, speculator, image_encoder, suppressed_tokens
        )
        self.runner = ModelRunner(kv_cache)
        self.output = OutputProcessor(StepStats(cost_model, limits))
        self.scheduler = Scheduler(
            kv_cache, self.prefix_cache, self.output, info.parallel, cost_model, image_encoder
        )
        entries = EntryBuilder(kv_cache, image_encoder)
        self.idle_prefill = IdlePrefill(kv_cache, self.prefix_cache, entries, cost_model)
        self._vocabulary = vocabulary
        self._prepared: dict[str, list[Sequence]] = {}
        self._has_idle_work = False
        self._wants_invariance = wants_invariance
        self._warnings: list[str] = []
        self._refresh_info()

    def step(self) -> list[Event]:
        try:
            batch = self.scheduler.schedule()
            if batch:
                batch = self.speculator.propose(batch)
                pending = self.runner.submit(batch)
                self.output.flush()  # The last step's text and statistics, while the device works.
                results = verify(batch, pending.wait())
                self.speculator.update(results)
                self.scheduler.update(results)
            else:
                self.output.flush(idle=True)
        except RequestFailedError as failure:
            self.scheduler.fail(failure.request_id, failure.error)
        except ModelFailedError as error:
            self.scheduler.fail_running(error)
        return self.output.take()

    def stream_to(self, sink: Callable[[list[Event]], None]) -> None:
        self.output.sink = sink

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.output)

    def needs_preparing(self, request: GenerationRequest) -> bool:
        return bool(request.grammar or request.images or request.sampling.dry_multiplier)

    def prepare(self, request: GenerationRequest) -> None:
        self._prepared[request.id] = self.input.sequences(request)

    def count_image_tokens(self, image: Image, cache_salt: str) -> int:
        encoder = self.input.image_encoder
        parts = encoder.split(image, cache_salt) if encoder else ()
        return sum(part.cells if isinstance(part, ImageChunk) else len(part) for part in parts)

    def submit(self, request: GenerationRequest, *row_readers: RowReader) -> None:
        sequences = self._sequences(request)
        self.idle_prefill.observe(sequences[0])
        for sequence in sequences:
            sequence.draft_state.row_readers += row_readers
        self.scheduler.add(sequences)
        self._has_idle_work = True

    def prefill_when_idle(self, request: IdlePrefillRequest) -> None:
        self.idle_prefill.add(self._sequences(request)[0], request.client)

    def _sequences(self, request: GenerationRequest) -> list[Sequence]:
        return self._prepared.pop(request.id, None) or self.input.sequences(request)

    def cancel(self, request_id: str) -> None:
        self.scheduler.finish(request_id, "cancelled")

    def limit_step_seconds(self, seconds: float) -> None:
        builder = self.scheduler.builder
        builder.step_seconds = min(seconds, builder.step_seconds)

    def limit_cache_bytes(self, size: int) -> None:
        self.prefix_cache.tiers.limit_host(min(size, self.info.prefix_cache_bytes))

    def work_while_idle(self) -> bool:
        if self._vocabulary.end_tokens:
            # Building it holds the GIL, so a request's grammar would stop the steps for it.
            tokenizer_for(self._vocabulary, "grammar")
        is_saving = self.prefix_cache.save_some()
        # What has been saved can make way for idle prefill.
        if self.prefix_cache.has_unsaved or self.idle_prefill.step():
            return True
        self._has_idle_work = is_saving or self.speculator.work_while_idle()
        return self._has_idle_work

    def close(self) -> None:
        for sequence in list(self.scheduler.running):
            self.scheduler.retire(sequence)
        self.prefix_cache.close()
        self.speculator.close()

    def stats(self) -> SchedulerStats:
        self._refresh_info()
        running = self.scheduler.running
        context = max((len(sequence.tokens) for sequence in running), default=0)
        used_cells = self.kv_cache.used_cells(self.prefix_cache.running_slots)
        return SchedulerStats(
            running=len(running),
            waiting=len(self.scheduler.waiting),
            kv_usage=used_cells / self.kv_cache.limits.cells,
            cached_conversations=self.prefix_cache.idle_conversations,
            cache_bytes=self.prefix_cache.bytes_by_tier,
            cost_curve=self.speculator.cost_model.points(context),
            steps=self.output.step_stats.steps,
            outside_seconds=self.output.step_stats.outside_seconds,
            idle_prefill_tokens=self.idle_prefill.tokens,
            has_idle_work=self._has_idle_work,
            progress=tuple(map(_progress, running)),
        )

    def _refresh_info(self) -> None:
        """The load's warnings stay in `info.degraded`. These come and go."""
        warnings = [*self.prefix_cache.warnings, *self.speculator.warnings]
        # A later pass, such as an image's, may be the first to need a stock kernel.
        if variance := self.kv_cache.runner.variance:
            self.info = replace(self.info, batch_invariant=False, batch_invariant_reason=variance)
            warnings += [f"batch_invariant does not hold: {variance}."] * self._wants_invariance
        if warnings != self._warnings:
            lasting = [each for each in self.info.degraded if each not in self._warnings]
            self.info = replace(self.info, degraded=(*lasting, *warnings))
            self._warnings = warnings


def _progress(sequence: Sequence) -> ChoiceProgress:
    computed = min(sequence.num_computed_tokens, sequence.prompt_length)
    stats = replace(sequence.stats(), prompt_tokens=computed)
    return ChoiceProgress(sequence.request.id, sequence.choice, **vars(stats))
