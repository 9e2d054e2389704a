"""Loads MTP, EAGLE-3, DFlash and DSpark heads beside their target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.engine.draft_site import DraftSite
from foredraft.engine.fitting import Fit, Needs, fit
from foredraft.engine.head_fit import ASSISTANT, misfit, taps_for
from foredraft.llama.contents import Contents, read_contents
from foredraft.llama.devices import free_host_bytes
from foredraft.llama.footprint import Footprint
from foredraft.llama.head_runner import HeadRunner
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import ContextSettings
from foredraft.llama.taps import Taps
from foredraft.speculation.drafters.dflash import DflashDrafter
from foredraft.speculation.drafters.dspark import DsparkDrafter
from foredraft.speculation.drafters.eagle3 import Eagle3Drafter
from foredraft.speculation.drafters.mtp import AssistantDrafter, MtpDrafter
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import Drafter
from foredraft.speculation.vocabulary_check import check_same_vocabulary

# The rows of a head's pass. It has as many cells beyond the target's, for its guesses.
_ROWS = 256


def load_head(kind: str, site: DraftSite) -> Drafter:
    if site.memory.runner is not site.target:
        raise ModelLoadError(
            f"{kind} cannot run with static_shapes. Use suffix, a draft model or draft-medusa."
        )
    contents, mtp = read_contents(site.path), kind == "draft-mtp"
    open_context = partial(HeadRunner, target=site.target, mtp=mtp)
    settings = _context_settings(site, mtp)
    if site.path == site.spec.main_path:
        model = site.target.model
        _check(kind, site, contents, model)
        _note_ignored_device(site)
    else:
        footprint = Footprint(site.path, open_context, load_mtp=mtp)
        try:
            _check(kind, site, contents, footprint.model)
            fitted = _fit(site, footprint, settings)
        finally:
            footprint.close()
        settings = replace(settings, cells=fitted.context_size)
        devices = site.devices if fitted.gpu_layers else []
        model = LlamaModel(site.path, devices, fitted.gpu_layers, load_mtp=mtp)
    head = open_context(model, settings)
    taps = Taps(site.target, taps_for(kind, model, site.target.model))
    try:
        return _drafter_class(kind, contents)(head, taps, site.memory)
    except ModelFailedError as error:
        head.close()
        raise ModelLoadError(f"The head in {site.path.name} cannot run: {error}") from error


def _drafter_class(
    kind: str, contents: Contents
) -> Callable[[HeadRunner, Taps, KvMemory], Drafter]:
    classes: dict[str, Callable[[HeadRunner, Taps, KvMemory], Drafter]] = {
        "draft-mtp": AssistantDrafter if contents.architecture == ASSISTANT else MtpDrafter,
        "draft-eagle3": Eagle3Drafter,
        "draft-dflash": DflashDrafter,
        "draft-dspark": partial(
            DsparkDrafter, confident="conf_proj.weight" in contents.tensor_bytes
        ),
    }
    return classes[kind]


def _check(kind: str, site: DraftSite, contents: Contents, head: LlamaModel) -> None:
    target = site.target.model
    if reason := misfit(kind, contents, head, target):
        raise ModelLoadError(
            f"The {kind} head in {site.path.name} does not fit {target.path.name}: {reason}."
        )
    if head is not target:
        check_same_vocabulary(target.vocabulary, head.vocabulary, site.path.name)


def _context_settings(site: DraftSite, mtp: bool) -> ContextSettings:
    target = site.target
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


def _fit(site: DraftSite, footprint: Footprint, settings: ContextSettings) -> Fit:
    model = footprint.model
    needs = Needs(
        site.path.name,
        model.weight_bytes,
        model.all_layers + 1,
        settings.cells,
        lambda cells: footprint.context_bytes(replace(settings, cells=cells)),
    )
    host_free = free_host_bytes()
    # Some devices do not say what they have free.
    gpu_free = sum(device.free_bytes for device in site.devices) or host_free
    gpu_layers = site.spec.recipe.speculative_config.draft_gpu_layers
    fitted = fit(needs, host_free, gpu_free if site.devices else None, None, gpu_layers)
    if fitted.context_size < site.placed.fit.context_size:
        site.degraded.append(
            f"The head holds only {fitted.context_size} tokens of context; it drafts for longer "
            "requests from their latest tokens."
        )
    return fitted


def _note_ignored_device(site: DraftSite) -> None:
    config = site.spec.recipe.speculative_config
    asked = config.draft_device is not None or config.draft_gpu_layers is not None
    if asked and site.spec.draft_path is None:
        site.degraded.append(
            "draft_device and draft_gpu_layers do not move MTP layers that are inside the main "
            "GGUF. To place them elsewhere, name a separate MTP file as the draft_model."
        )
