"""Loads MTP, EAGLE-3, DFlash and DSpark heads beside their target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.contents import Contents, read_contents
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.devices import free_host_bytes
from foredraft.llama.footprint import Footprint
from foredraft.llama.head_runner import HeadRunner
from foredraft.llama.hidden_states import AuxHiddenStates
from foredraft.llama.model import LlamaModel
from foredraft.loading.context import LoadContext
from foredraft.loading.fitting import Fit, MemoryEstimate, fit
from foredraft.loading.head_fit import DFLASH, DSPARK, EAGLE3, MTP, HeadKind, misfit
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.dflash import DflashDrafter
from foredraft.speculation.drafters.dspark import DsparkDrafter
from foredraft.speculation.drafters.eagle3 import Eagle3Drafter
from foredraft.speculation.drafters.mtp import AssistantDrafter, MtpDrafter
from foredraft.speculation.drafters.registry import ASSISTANT
from foredraft.speculation.vocabulary_check import check_same_vocabulary

# The rows of a head's pass. It has as many cells beyond the target's, for its drafts.
_ROWS = 256


def load_mtp(context: LoadContext) -> Drafter:
    assistant = read_contents(context.path).architecture == ASSISTANT
    return _load(MTP, context, AssistantDrafter if assistant else MtpDrafter)


def load_eagle3(context: LoadContext) -> Drafter:
    return _load(EAGLE3, context, Eagle3Drafter)


def load_dflash(context: LoadContext) -> Drafter:
    return _load(DFLASH, context, DflashDrafter)


def load_dspark(context: LoadContext) -> Drafter:
    confident = "conf_proj.weight" in read_contents(context.path).tensor_bytes
    return _load(DSPARK, context, partial(DsparkDrafter, confident=confident))


def _load(
    kind: HeadKind,
    context: LoadContext,
    create: Callable[[HeadRunner, AuxHiddenStates, KvCache], Drafter],
) -> Drafter:
    if context.kv_cache.runner is not context.target:
        raise ModelLoadError(
            f"{kind.name} cannot run with static_shapes. Use suffix, a draft model or draft-medusa."
        )
    contents, mtp = read_contents(context.path), kind.mtp
    open_context = partial(HeadRunner, target=context.target, mtp=mtp)
    settings = _context_settings(context, mtp)
    if context.path == context.spec.main_path:
        model = context.target.model
        _check(kind, context, contents, model)
        _note_ignored_device(context)
    else:
        footprint = Footprint(context.path, open_context, load_mtp=mtp)
        try:
            _check(kind, context, contents, footprint.model)
            fitted = _fit(context, footprint, settings)
        finally:
            footprint.close()
        settings = replace(settings, cells=fitted.context_size)
        devices = context.devices if fitted.gpu_layers else []
        model = LlamaModel(context.path, devices, fitted.gpu_layers, load_mtp=mtp)
    head = open_context(model, settings)
    aux = AuxHiddenStates(context.target, kind.aux_layers(model, context.target.model))
    try:
        return create(head, aux, context.kv_cache)
    except ModelFailedError as error:
        head.close()
        raise ModelLoadError(f"The head in {context.path.name} cannot run: {error}") from error


def _check(kind: HeadKind, context: LoadContext, contents: Contents, head: LlamaModel) -> None:
    target = context.target.model
    if reason := misfit(kind, contents, head, target):
        raise ModelLoadError(
            f"The {kind.name} head in {context.path.name} does not fit {target.path.name}: "
            f"{reason}."
        )
    if head is not target:
        check_same_vocabulary(target.vocabulary, head.vocabulary, context.path.name)


def _context_settings(context: LoadContext, mtp: bool) -> ContextSettings:
    target = context.target
    rows = max(_ROWS, 4 * target.limits.slots)
    return replace(
        target.settings,
        cells=target.limits.cells + rows,
        batch_rows=rows,
        ubatch_rows=rows,
        # The other heads compute logits for every row.
        output_rows=max(16, target.limits.slots) if mtp else rows,
        snapshots=0,
        spare_branches=0,
    )


def _fit(context: LoadContext, footprint: Footprint, settings: ContextSettings) -> Fit:
    model = footprint.model
    estimate = MemoryEstimate(
        context.path.name,
        model.weight_bytes,
        model.all_layers + 1,
        settings.cells,
        lambda cells: footprint.context_bytes(replace(settings, cells=cells)),
    )
    host_free = free_host_bytes()
    # Some devices do not say what they have free.
    gpu_free = sum(device.free_bytes for device in context.devices) or host_free
    gpu_layers = context.spec.recipe.speculative_config.draft_gpu_layers
    fitted = fit(estimate, host_free, gpu_free if context.devices else None, None, gpu_layers)
    if fitted.context_size < context.placed.fit.context_size:
        context.degraded.append(
            f"The head holds only {fitted.context_size} tokens of context; it drafts for longer "
            "requests from their latest tokens."
        )
    return fitted


def _note_ignored_device(context: LoadContext) -> None:
    config = context.spec.recipe.speculative_config
    asked = config.draft_device is not None or config.draft_gpu_layers is not None
    if asked and context.spec.draft_path is None:
        context.degraded.append(
            "draft_device and draft_gpu_layers do not move MTP layers that are inside the main "
            "GGUF. To place them elsewhere, name a separate MTP file as the draft_model."
        )
