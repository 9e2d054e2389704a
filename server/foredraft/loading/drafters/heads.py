"""Loads MTP, EAGLE-3, Medusa and the DFlash family of heads beside their target.

Each is checked first, since llama.cpp aborts or reads out of bounds where a head does not fit.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.contracts.gguf_header import ASSISTANT, GgufHeader, read_model_header
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.breakdown import HOST, Usage
from foredraft.llama.heads.hidden_states import (
    HIDDEN,
    AuxHiddenStates,
    AuxLayer,
    feature_widths,
    missing_layer,
)
from foredraft.llama.heads.medusa import MedusaHeads, read_heads
from foredraft.llama.heads.runner import HeadRunner, drafted_tokens, mask_token, target_layers
from foredraft.llama.model import LlamaModel
from foredraft.llama.pinned.facts import MTP_ARCHITECTURES, SEVERAL_MTP_LAYERS
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.drafters.loader import LoadContext, WeightsLoader
from foredraft.loading.fit.budget import Footprint
from foredraft.loading.fit.layout import Layout
from foredraft.loading.self_test import features_fault
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.models.chained_head import Eagle3Drafter
from foredraft.speculation.drafters.models.dflash import DRAFTER_OF_VARIANT
from foredraft.speculation.drafters.models.medusa import MedusaDrafter
from foredraft.speculation.drafters.models.mtp import (
    AssistantDrafter,
    LayeredMtpDrafter,
    MtpDrafter,
)
from foredraft.speculation.vocabulary_check import check_same_vocabulary

_SHARED_CELL_KEYS = ("attention.key_length", "attention.key_length_swa")
# The rows of a head's pass. It has as many cells beyond the target's, for its drafts.
_ROWS = 256
# The most rows with output that one sequence usually has in a pass of the other heads.
_BLOCK_ROWS = 17


def _vocabulary_misfit(header: GgufHeader, head: LlamaModel, target: LlamaModel) -> str | None:
    if head.vocabulary.size != target.vocabulary.size:
        return (
            f"its vocabulary has {head.vocabulary.size} tokens, and the target's has "
            f"{target.vocabulary.size}"
        )
    if "d2t" in header.tensors and "output.weight" not in header.tensors:
        return "it has a reduced vocabulary, but no output layer for it"
    # llama.cpp writes each logit where this table says.
    tokens = drafted_tokens(head)
    if tokens is not None and not ((tokens >= 0) & (tokens < head.vocabulary.size)).all():
        return "its reduced vocabulary (d2t) is not a list of the target's tokens"
    return None


def _other_width(expected: int, actual: int) -> str | None:
    if expected == actual:
        return None
    return f"it was made for a hidden size of {expected}, and the target's is {actual}"


class HeadLoader(WeightsLoader):
    @abstractmethod
    def _aux_layers(self, head: LlamaModel, target: LlamaModel) -> list[AuxLayer]:
        """The target's hidden states that the head reads."""

    @abstractmethod
    def _misfit(self, header: GgufHeader, head: LlamaModel, target: LlamaModel) -> str | None:
        """Why this kind of head cannot run on the target, if it cannot."""

    @abstractmethod
    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter: ...

    def _reads_on_device(self, model: LlamaModel, target: LlamaRunner) -> bool:
        """Whether it can take its features from the target's device. EAGLE-3 cannot."""
        return False

    def _keeps_on_device(self, model: LlamaModel, layout: Layout, target: LlamaRunner) -> bool:
        # That is set where the host is a bus away. A head on the CPU needs them on the host.
        is_far = target.settings.candidate_rows and (self.in_main_file or layout.devices)
        return bool(is_far) and self._reads_on_device(model, target)

    def check(self, model: LlamaModel | None, target: LlamaModel, *, static: bool) -> None:
        if static:
            raise ModelLoadError(
                f"{self.name} cannot run with static_shapes. Use suffix, a draft model or "
                "draft-medusa."
            )
        header, head = read_model_header(self.path), model or target
        if reason := (
            self._misfit(header, head, target)
            or missing_layer(target, self._aux_layers(head, target))
            or _vocabulary_misfit(header, head, target)
        ):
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
            expert_cache_bytes=0,
            candidate_rows=target.settings.candidate_rows and (1 if self.load_mtp else _BLOCK_ROWS),
        )
        return HeadRunner(model, settings, target, mtp=self.load_mtp)

    def feature_buffers(
        self, model: LlamaModel, layout: Layout, target: LlamaRunner, homes: Sequence[str]
    ) -> list[Footprint]:
        rows = min(target.settings.batch_rows, target.limits.cells)
        on_device = self._keeps_on_device(model, layout, target)
        buffers: list[Footprint] = []
        for layer, width in feature_widths(target.model, self._aux_layers(model, target.model)):
            # A batch's features, in llama.cpp's buffer and in our copy.
            buffers.append({HOST: Usage(compute=2 * 4 * width * rows)})
            if on_device:
                buffers.append({homes[-1]: Usage(compute=4 * width * rows)})
            # A layer's input can no longer be overwritten by the layers after it.
            if layer is not HIDDEN:
                kept = min(rows, target.settings.ubatch_rows)
                buffers.append({homes[layer]: Usage(compute=4 * width * kept)})
        return buffers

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
        aux = AuxHiddenStates(target, self._aux_layers(model, target.model))
        try:
            if self._keeps_on_device(model, context.layout, target):
                self._try_on_device(aux, head, context)
            return self._drafter(head, aux, context.kv_cache)
        except ModelFailedError as error:
            head.close()
            raise ModelLoadError(f"The head in {self.path.name} cannot run: {error}") from error

    def _try_on_device(self, aux: AuxHiddenStates, head: HeadRunner, context: LoadContext) -> None:
        aux.keep_on_device(head)
        if not aux.on_device:
            return
        if fault := features_fault(context.target, head, aux, paired=self.load_mtp):
            context.notes.append(
                f"{self.name} gets its features by way of the host. On the GPU's own way {fault}."
            )
        else:
            aux.keep_on_device(head)


class MtpLoader(HeadLoader):
    load_mtp = True

    def _aux_layers(self, head: LlamaModel, target: LlamaModel) -> list[AuxLayer]:
        return [HIDDEN]

    def _misfit(self, header: GgufHeader, head: LlamaModel, target: LlamaModel) -> str | None:
        own, architecture = header.architecture, target.vocabulary.architecture
        if own == ASSISTANT and architecture == "gemma4":
            for key in _SHARED_CELL_KEYS:
                expected = head.vocabulary.metadata(f"{own}.{key}")
                if expected != target.vocabulary.metadata(f"{architecture}.{key}"):
                    return f"it reads the target's KV cache, and their {key} differ"
        elif own != architecture:
            return f"it is a {own} head, and the target is a {architecture} model"
        elif own not in MTP_ARCHITECTURES:
            return f"llama.cpp cannot run the MTP layers of a {own} model"
        elif (layers := head.all_layers - head.layers) > 1 and own not in SEVERAL_MTP_LAYERS:
            return f"it has {layers} MTP layers, and llama.cpp runs those of a {own} model with one"
        return _other_width(head.hidden_width, target.hidden_width)

    def _reads_on_device(self, model: LlamaModel, target: LlamaRunner) -> bool:
        # Gemma 4's head reads only the latest row, and several layers each read every row.
        return _mtp_drafter(model) is MtpDrafter

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        return _mtp_drafter(head.model)(head, aux, kv_cache)


def _mtp_drafter(model: LlamaModel) -> type[MtpDrafter | AssistantDrafter]:
    if model.vocabulary.architecture == ASSISTANT:
        return AssistantDrafter
    return LayeredMtpDrafter if model.all_layers - model.layers > 1 else MtpDrafter


class Eagle3Loader(HeadLoader):
    def _aux_layers(self, head: LlamaModel, target: LlamaModel) -> list[AuxLayer]:
        return [HIDDEN if layer == target.layers else layer for layer in target_layers(head)]

    def _misfit(self, header: GgufHeader, head: LlamaModel, target: LlamaModel) -> str | None:
        if head.layers != 1:
            return f"it has {head.layers} layers, and llama.cpp runs EAGLE-3 with one"
        widths = [int(head.vocabulary.metadata("eagle3.target_hidden_size") or 0)]
        if not {"token_embd.weight", "output.weight"} <= header.tensors.keys():
            widths.append(head.width)
        if target.layers in target_layers(head) and target.hidden_width != target.width:
            return _other_width(widths[0], target.hidden_width)
        return next(filter(None, (_other_width(width, target.width) for width in widths)), None)

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        return Eagle3Drafter(head, aux, kv_cache)


class DflashLoader(HeadLoader):
    def _aux_layers(self, head: LlamaModel, target: LlamaModel) -> list[AuxLayer]:
        return [*target_layers(head)]

    def _misfit(self, header: GgufHeader, head: LlamaModel, target: LlamaModel) -> str | None:
        variant = header.dflash_variant
        has_other_layers = header.setting("hyper_connection.count") or header.setting(
            "attention.kv_lora_rank"
        )
        if variant in ("dflash2", "lilicorr") and has_other_layers:
            return f"llama.cpp cannot run a {variant} head on DeepSeek's or Mistral's layers"
        if not target_layers(head):
            return "it names no target_layers"
        if mask_token(head) is None:
            return "its vocabulary has no mask token"
        block = head.vocabulary.metadata("dflash.block_size")
        if (variant != "dflash" and block is None) or not 2 <= int(block or 2) <= _ROWS:
            return f"its block_size is missing, or not between 2 and {_ROWS}"
        return _other_width(head.width, target.width)

    def _reads_on_device(self, model: LlamaModel, target: LlamaRunner) -> bool:
        # Snapshots and images split a pass into several calls, and each overwrites the buffer.
        is_one_call = not (target.limits.snapshot_rows or self.spec.mmproj_path)
        # LiliCorr reads back what it makes of the latest row.
        return is_one_call and read_model_header(self.path).dflash_variant != "lilicorr"

    def _drafter(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> Drafter:
        header = read_model_header(self.path)
        drafter = DRAFTER_OF_VARIANT[str(header.dflash_variant)]
        return drafter(self.name, header, head, aux, kv_cache)


class MedusaLoader(WeightsLoader):
    runs_in_llama = False

    def check(self, model: LlamaModel | None, target: LlamaModel, *, static: bool) -> None:
        read_heads(self.path, target.vocabulary)

    def notes(self, context_size: int) -> list[str]:
        device = self.spec.recipe.speculative_config.draft_device or "cpu"
        if device.strip().lower() in ("cpu", "none", "auto"):
            return []
        return [f"{self.name} runs on the CPU, whatever draft_device says."]

    def load(self, context: LoadContext) -> Drafter:
        return MedusaDrafter(MedusaHeads(self.path, context.target.model.vocabulary))
