"""Finds out which drafters with weights a recipe has at hand, and loads them."""

import pkgutil
from dataclasses import replace
from pathlib import Path

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.contents import read_contents
from foredraft.llama.devices import Device, choose_devices, list_devices
from foredraft.llama.hidden_states import MTP_ARCHITECTURES
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.context import LoadContext
from foredraft.loading.placement import LoadConfig, Placement
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.registry import WEIGHTS, drafter_for, is_head

# Set aside for the draft's context while the target's is fitted, as a share of the draft's file.
_CONTEXT_ALLOWANCE = 1.0


class DraftLoader:
    def __init__(self, spec: ModelSpec, present: list[Device]) -> None:
        self._spec = spec
        self._config = config = spec.recipe.speculative_config
        wanted = config.draft_device or spec.recipe.recipe_options.device
        self._devices = choose_devices(wanted, present, "speculative_config.draft_device")
        # A sentence for each thing that runs worse than the recipe asked.
        self.degraded: list[str] = []
        self._files = _files_by_kind(spec)
        self.needs_mtp_layers = any(
            WEIGHTS[kind].in_main_file and path == spec.main_path
            for kind, path in self._files.items()
        )

    def leave_room(self, config: LoadConfig) -> LoadConfig:
        """The target's load config, less the memory that the draft will need."""
        if self.needs_mtp_layers:
            size = int(read_contents(self._spec.main_path).mtp_bytes * (1 + _CONTEXT_ALLOWANCE))
            config = _less(config, size, on_gpu=bool(config.devices) and config.gpu_layers != 0)
        if self._spec.draft_path is None:
            return config
        size = int(self._spec.draft_path.stat().st_size * (1 + _CONTEXT_ALLOWANCE))
        if not self._devices or self._config.draft_gpu_layers == 0:
            return _less(config, size, on_gpu=False)
        shared = any(device in config.devices for device in self._devices)
        return _less(config, size if shared else 0, on_gpu=True)

    def load(self, target: LlamaRunner, kv_cache: KvCache, placed: Placement) -> list[Drafter]:
        names = ",".join(device.name for device in self._devices) or "none"
        drafters = []
        for kind, path in self._files.items():
            # Read again, now that the target has taken its memory.
            devices = choose_devices(names, list_devices(), "speculative_config.draft_device")
            context = LoadContext(
                self._spec, path, devices, target, kv_cache, placed, self.degraded
            )
            try:
                drafters.append(pkgutil.resolve_name(WEIGHTS[kind].loader)(context))
            except ModelLoadError as error:
                if self._spec.draft_path or kind in self._config.spec_types:
                    raise
                # Nobody asked for these layers, so the model must still load.
                self.degraded.append(f"The model's MTP layers are not used. {error}")
        return drafters


def _less(config: LoadConfig, size: int, *, on_gpu: bool) -> LoadConfig:
    if on_gpu:
        return replace(config, reserved_gpu_bytes=config.reserved_gpu_bytes + size)
    return replace(config, reserved_host_bytes=config.reserved_host_bytes + size)


def _files_by_kind(spec: ModelSpec) -> dict[str, Path]:
    config, draft = spec.recipe.speculative_config, spec.draft_path
    names = config.spec_types
    main = read_contents(spec.main_path)
    if is_head(main):
        raise ModelLoadError(
            f"{spec.main_path.name} is a draft head, not a model. Name it as the draft_model, "
            "beside the model that it was trained for."
        )
    files = {drafter_for(read_contents(draft), names): draft} if draft else {}
    looking = "auto" in names and config.draft_max > 0 and not draft
    # A draft_model that no chosen drafter would run is a mistake to report.
    unused = draft and not {"auto", *files}.intersection(names)
    for kind, weights in WEIGHTS.items():
        wanted = kind in names or (looking and main.architecture in MTP_ARCHITECTURES)
        if weights.in_main_file and weights.recognizes(main) and wanted and not unused:
            files = {kind: spec.main_path} | files
    for name in names:
        if name in WEIGHTS and name not in files:
            raise ModelLoadError(_why_missing(name, spec))
    return files


def _why_missing(name: str, spec: ModelSpec) -> str:
    if draft := spec.draft_path:
        return (
            f"spec_type names {name}, but {draft.name} is for "
            f"{drafter_for(read_contents(draft))}. Name that, or auto, or choose another "
            "draft_model."
        )
    if WEIGHTS[name].in_main_file:
        return (
            f"spec_type {name} needs MTP layers, and {spec.main_path.name} has none. Use a GGUF "
            "that keeps them, or name a separate MTP file as the draft_model."
        )
    return f"spec_type {name} needs a draft_model."
