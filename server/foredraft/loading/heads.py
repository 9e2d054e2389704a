"""Loads MTP, EAGLE-3, DFlash and DSpark heads beside their target."""

from abc import abstractmethod
from dataclasses import replace

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.contents import read_contents
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.context import LoadContext, WeightsLoader
from foredraft.loading.head_fit import DFLASH, DSPARK, EAGLE3, MTP, HeadKind, misfit
from foredraft.loading.layout import Layout
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.dflash import DflashDrafter
from foredraft.speculation.drafters.dspark import DsparkDrafter
from foredraft.speculation.drafters.eagle3 import Eagle3Drafter
from foredraft.speculation.drafters.mtp import AssistantDrafter, LayeredMtpDrafter, MtpDrafter
from foredraft.speculation.drafters.registry import ASSISTANT
from foredraft.speculation.vocabulary_check import check_same_vocabulary

# The rows of a head's pass. It has as many cells beyond the target's, for its drafts.
_ROWS = 256
# The most rows with output that one sequence usually has in a pass of the other heads.
_BLOCK_ROWS = 17


class HeadLoader(WeightsLoader):
    kind: HeadKind

    @abstractmethod
    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter: ...

    def _keep_on_device(self, aux: AuxHiddenStates, head: HeadRunner, target: LlamaRunner) -> None:
        """llama.cpp has no way to for EAGLE-3."""

    def check(self, model: LlamaModel | None, target: LlamaModel, *, static: bool) -> None:
        if static:
            raise ModelLoadError(
                f"{self.name} cannot run with static_shapes. Use suffix, a draft model or "
                "draft-medusa."
            )
        if reason := misfit(self.kind, read_contents(self.path), model or target, target):
            raise ModelLoadError(
                f"The {self.name} head in {self.path.name} does not fit {target.path.name}: "
                f"{reason}."
            )
        if model:
            check_same_vocabulary(target.vocabulary, model.vocabulary, self.path.name)

    def open_context(self, model: LlamaModel, layout: Layout, target: LlamaRunner) -> HeadRunner:
        rows = max(_ROWS, 4 * target.limits.slots)
        settings = replace(
            target.settings,
            cells=target.limits.cells + rows,
            batch_rows=rows,
            ubatch_rows=rows,
            # The other heads compute logits for every row.
            output_rows=max(16, target.limits.slots) if self.load_mtp else rows,
            snapshots=0,
            spare_branches=0,
            candidate_rows=target.settings.candidate_rows and (1 if self.load_mtp else _BLOCK_ROWS),
        )
        return HeadRunner(model, settings, target, mtp=self.load_mtp)

    def notes(self, context_size: int) -> list[str]:
        config = self.spec.recipe.speculative_config
        asked = config.draft_device is not None or config.draft_gpu_layers is not None
        if not asked or self.spec.draft_path:
            return []
        return [
            "draft_device and draft_gpu_layers do not move MTP layers that are inside the main "
            "GGUF. To place them elsewhere, name a separate MTP file as the draft_model."
        ]

    def load(self, context: LoadContext) -> Drafter:
        target = context.target
        model = target.model if self.in_main_file else self._load_model(context)
        head = self.open_context(model, context.layout, target)
        aux = AuxHiddenStates(target, self.kind.aux_layers(model, target.model))
        # That is set where the host is a bus away.
        if target.settings.candidate_rows:
            self._keep_on_device(aux, head, target)
        try:
            return self._drafter(head, aux, context.kv_cache)
        except ModelFailedError as error:
            head.close()
            raise ModelLoadError(f"The head in {self.path.name} cannot run: {error}") from error


class MtpLoader(HeadLoader):
    kind, load_mtp = MTP, True

    def _keep_on_device(self, aux: AuxHiddenStates, head: HeadRunner, target: LlamaRunner) -> None:
        # Gemma 4's head reads only the latest row, and several layers each read every row.
        if _mtp_drafter(head.model) is MtpDrafter:
            aux.keep_hidden_state_on_device(head)

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        return _mtp_drafter(head.model)(head, aux, kv_cache)


def _mtp_drafter(model: LlamaModel) -> type[MtpDrafter | AssistantDrafter]:
    if model.vocabulary.architecture == ASSISTANT:
        return AssistantDrafter
    return LayeredMtpDrafter if model.all_layers - model.layers > 1 else MtpDrafter


class Eagle3Loader(HeadLoader):
    kind = EAGLE3

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        return Eagle3Drafter(head, aux, kv_cache)


class DflashLoader(HeadLoader):
    kind = DFLASH

    def _keep_on_device(self, aux: AuxHiddenStates, head: HeadRunner, target: LlamaRunner) -> None:
        # Snapshots and images split a pass into several calls.
        if not (target.limits.snapshot_rows or self.spec.mmproj_path):
            aux.keep_layers_on_device(head)

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        return DflashDrafter(head, aux, kv_cache)


class DsparkLoader(DflashLoader):
    kind = DSPARK

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        confident = "conf_proj.weight" in read_contents(self.path).tensor_bytes
        return DsparkDrafter(head, aux, kv_cache, confident=confident)
