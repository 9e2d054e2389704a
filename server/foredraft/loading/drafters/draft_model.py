"""Loads a whole small model as a drafter."""

from dataclasses import replace

from foredraft.contracts.runner import Runner
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.context import context_settings
from foredraft.loading.drafters.loader import LoadContext, WeightsLoader
from foredraft.loading.fit.dry_runs import cell_bytes
from foredraft.loading.fit.layout import Layout
from foredraft.loading.measure.passes import measure_curve
from foredraft.loading.static_runner import StaticRunner, needs_static_shapes
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.models.draft_simple import DraftModelDrafter
from foredraft.speculation.vocabulary_check import check_same_vocabulary


class DraftModelLoader(WeightsLoader):
    def check(self, model: LlamaModel | None, target: LlamaModel, *, static: bool) -> None:
        assert model is not None
        model.check_generates_text()
        check_same_vocabulary(target.vocabulary, model.vocabulary, self.path.name)
        settings = context_settings(model, self.spec.recipe.recipe_options, 0, static=False)
        self._cell_bytes, self._trained = cell_bytes(model, settings), model.trained_context

    def open_context(self, model: LlamaModel, layout: Layout, target: LlamaRunner) -> LlamaRunner:
        options, static = self.spec.recipe.recipe_options, self._is_static(layout)
        settings = context_settings(model, options, 0, static=static)
        cells = min(target.settings.cells, self._trained or target.settings.cells)
        settings = replace(
            settings,
            cells=cells + (settings.batch_rows if static else 0),
            slots=1 if static else options.parallel,
            spare_branches=0,
            threads=target.settings.threads,
            batch_threads=target.settings.batch_threads,
            free_cores=target.settings.free_cores,
            flash_attn=target.settings.flash_attn,
            captures_graphs=any(device.captures_graphs for device in layout.devices),
        )
        return LlamaRunner(model, settings)

    def notes(self, context_size: int) -> list[str]:
        if not 0 < self._trained < context_size:
            return []
        return [
            f"The draft model holds only {self._trained} tokens of context; longer requests go "
            "on without it."
        ]

    def load(self, context: LoadContext) -> Drafter:
        model = self._load_model(context)
        runner: Runner = self.open_context(model, context.layout, context.target)
        if self._is_static(context.layout):
            runner = StaticRunner(runner, self.path.name)
        setup = f"{context.setup} {context.layout.identity}"
        curve = measure_curve(
            runner, model, self._cell_bytes, self.spec.tuning_folder, setup, context.watch
        )
        return DraftModelDrafter(runner, curve, model.vocabulary.size)

    def _is_static(self, layout: Layout) -> bool:
        options = self.spec.recipe.recipe_options
        return bool(layout.devices) and needs_static_shapes(options, layout.devices)
