"""Finds out which drafters with weights a recipe has at hand, and loads them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.engine.draft_model_loading import load_draft_model
from foredraft.engine.draft_site import DraftSite
from foredraft.engine.placement import Placement, Wishes
from foredraft.llama.contents import read_contents
from foredraft.llama.devices import Device, choose_devices, list_devices
from foredraft.llama.runner import LlamaRunner
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import Drafter

_LOADERS: dict[str, Callable[[DraftSite], Drafter]] = {
    "draft-simple": load_draft_model,
}
# The kind of drafter that a GGUF is, by its architecture. Any other is a draft model.
_KINDS: dict[str, str] = {}

# Set aside for the draft's context while the target's is fitted, as a share of the draft's file.
_CONTEXT_ALLOWANCE = 1.0


class DraftSide:
    def __init__(self, spec: ModelSpec, present: list[Device]) -> None:
        self._spec = spec
        self._config = config = spec.recipe.speculative_config
        wanted = config.draft_device or spec.recipe.recipe_options.device
        self._devices = choose_devices(wanted, present, "speculative_config.draft_device")
        # A sentence for each thing that runs worse than the recipe asked.
        self.degraded: list[str] = []
        self.needs_mtp_layers = False
        self._files = _files_by_kind(spec)

    def leave_room(self, wishes: Wishes) -> Wishes:
        """The target's wishes, less the memory that the draft will need."""
        if self._spec.draft_path is None:
            return wishes
        size = int(self._spec.draft_path.stat().st_size * (1 + _CONTEXT_ALLOWANCE))
        if not self._devices or self._config.draft_gpu_layers == 0:
            return replace(wishes, reserved_host_bytes=size)
        shared = any(device in wishes.devices for device in self._devices)
        return replace(wishes, reserved_gpu_bytes=size if shared else 0)

    def load(self, target: LlamaRunner, memory: KvMemory, placed: Placement) -> list[Drafter]:
        names = ",".join(device.name for device in self._devices) or "none"
        drafters = []
        for kind, path in self._files.items():
            # Read again, now that the target has taken its memory.
            devices = choose_devices(names, list_devices(), "speculative_config.draft_device")
            site = DraftSite(self._spec, path, devices, target, memory, placed, self.degraded)
            drafters.append(_LOADERS[kind](site))
        return drafters


def _files_by_kind(spec: ModelSpec) -> dict[str, Path]:
    named = [n for n in spec.recipe.speculative_config.spec_types if n.startswith("draft-")]
    files = {}
    if spec.draft_path:
        kind = _KINDS.get(read_contents(spec.draft_path).architecture, "draft-simple")
        files[kind] = spec.draft_path
    for name in named:
        if name in files:
            continue
        if not spec.draft_path:
            raise ModelLoadError(f"spec_type {name} needs a draft_model.")
        raise ModelLoadError(
            f"spec_type names {name}, but {spec.draft_path.name} is for {next(iter(files))}. "
            "Name that, or auto, or choose another draft_model."
        )
    return files
